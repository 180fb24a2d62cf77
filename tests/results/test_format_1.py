"""Results and checkpoints that version 0.1.0 wrote; see `every_result.py`."""

import json
import shutil

import pytest
from every_result import ARCHIVE, CASES, CHECKPOINTED, problem
from support import COMM

import fem_inverse as fi

pytestmark = pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return COMM.bcast(folder)


def known(old, name):
    return json.loads((old / "known.json").read_text())[name]


@pytest.mark.filterwarnings("ignore:A file of format 1")
@pytest.mark.parametrize("name", CASES)
def test_a_result_opens_with_its_numbers_and_its_verdict(old, name):
    (kind, _, number), (expected, converged) = CASES[name], known(old, name)
    if kind == "refined" and COMM.size > 1:
        pytest.skip("format 1 labelled a refined mesh by its partition")
    result = fi.load(old / f"{name}.h5", problem(kind))
    assert number(result) == pytest.approx(expected, rel=1e-6)
    assert result.converged == converged and str(result) and len(result.to_frame().columns)


@pytest.mark.filterwarnings("ignore:A file of format 1")
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoint_resumes(old, name):
    kind, method, number = CASES[name]
    result = method(problem(kind).replace(discrete_truth=True), checkpoint=old / name)
    # A fit goes on to the optimum for today's data. The other methods had finished.
    expected = number(method(problem(kind))) if kind == "simulated" else known(old, name)[0]
    assert number(result) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:A file of format 1")
def test_other_sizes_and_settings_are_refused_and_other_data_are_warned_of(old):
    with pytest.raises(ValueError, match="differ in their unknowns"):
        fi.load(old / "fit.h5", problem("scalars"))
    with pytest.raises(ValueError, match="differ in the tolerance"):
        fi.minimize(problem("field"), tolerance=1e-3, checkpoint=old / "fit")
    readings = problem("field").data["data"].values
    with pytest.warns(UserWarning, match="differs from this problem in the measured values"):
        fi.load(old / "fit.h5", problem("field").with_readings(2 * readings))
    stronger = problem("field").replace(prior={"load": 2 * problem("field").prior["load"]})
    with pytest.warns(UserWarning, match="differs from this problem in the priors"):
        fi.load(old / "fit.h5", stronger)


@pytest.mark.filterwarnings("error")
def test_the_same_data_open_without_a_warning(old):
    assert fi.load(old / "control.h5", problem("bounded")).converged
