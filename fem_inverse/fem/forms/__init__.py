"""From UFL forms to operators with derivatives: analysis, compilation and assembly."""
