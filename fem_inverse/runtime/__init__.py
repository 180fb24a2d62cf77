"""What every long computation needs: progress, counts of work, and limits on memory."""
