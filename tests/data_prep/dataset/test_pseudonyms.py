import hmac
import json
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_prep.case import RejectedCase
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.utils.redaction import Redactor
from data_prep.utils.storage import lock_directory, read_json


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("/gone/Ann Lee/scan 1.png has values 0/255.", "ID has values 0/255."),
        ("/gone/Ann Lee is empty. Add a cases.csv.", "<path> is empty. Add a cases.csv."),
        ("Move /gone/Ann Lee/left eye.PNG, or /other/Bo Li/x y.nii.gz.", "Move <path>, or <path>."),
        ("Not found: '/other/Bo Li/IM0001'", "Not found: '<path>'"),
        (r"C:\Users\Bo Li\IM0001 is truncated", "<path> is truncated"),
        ("Bo_mask.tif does not fit export.zip/Bo Li/IM1.", "<path> does not fit <path>."),
        ("Ann and Ann_left, not Annotation", "A and A_left, not Annotation"),
        ("007 has 12 slices of 0.007 mm, 1/2 of 3 mm/px", "B has 12 slices of 0.007 mm, 1/2 of 3 mm/px"),
        ("Series 1.2.840.113619.2.55 is a .png or .nii.gz", "Series <UID> is a .png or .nii.gz"),
    ],
)
def test_redaction_removes_identifiers_and_keeps_the_reason(message, expected):
    redactor = Redactor()
    redactor.add_path("/gone/Ann Lee/scan 1.png", "ID")
    redactor.add_path("export.zip/Al/IM1")
    for identifier, replacement in {"Ann": "A", "007": "B", "12": "C"}.items():
        redactor.add_identifier(identifier, replacement)
    assert redactor.redact_text(message) == expected


def test_unregistered_relative_path_with_spaces_is_found_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Ward 7/Ann Lee").mkdir(parents=True)
    assert Redactor().redact_text("No series in Ward 7/Ann Lee. Check it.") == "No series in <path>. Check it."


def test_discovery_result_and_its_readers_expose_no_identifier(tmp_path):
    source = tmp_path / "Ward 7"
    source.mkdir()
    Image.new("RGB", (64, 64), "red").save(source / "Ann Lee.png")
    (source / "Bo Li.png").write_bytes(b"corrupt")
    pseudonyms, original = Pseudonyms(tmp_path / "out"), find_cases(source, labelled=False)
    original.refused.append(RejectedCase("Cy", f"{source}/Cy", f"{source}/Cy of MRN77 has a gap.", "MRN77", "test"))
    original.errors.append(f"{source}/Di.png has no image.")
    discovery = pseudonyms.pseudonymise_discovery(original)
    name, patient = pseudonyms.register_case("Cy"), pseudonyms.register_patient("MRN77")
    assert discovery.refused == [RejectedCase(name, name, f"{name} of {patient} has a gap.", patient, "test")]
    assert discovery.errors == ["<path> has no image."]
    readable, corrupt = discovery.cases
    assert [pseudonyms.get_real_name(case.name) for case in discovery.cases] == ["Ann_Lee", "Bo_Li"]
    assert np.array_equal(readable.read().array, original.cases[0].read().array)
    with pytest.raises(InputError, match=corrupt.name) as error:
        corrupt.read()
    public_text = str(
        [error.value, discovery.notes, [(case.name, case.source, case.patient) for case in discovery.cases]]
    )
    assert not any(word in public_text for word in ("Ann", "Lee", "Bo", "Ward", str(tmp_path)))

    scan = replace(readable.read(), quality_warnings=(f"{source}/Ann Lee.png is blurred.",))
    case = replace(original.cases[0], reader=lambda: scan)
    assert pseudonyms.pseudonymise_case(case).read().quality_warnings == (f"{readable.name} is blurred.",)
    scan = replace(scan, burned_in_annotation=True)
    with pytest.raises(InputError, match="BurnedInAnnotation"):
        pseudonyms.pseudonymise_case(case).read()


def test_existing_key_keeps_its_pseudonyms_and_entries(tmp_path):
    expected = "case_" + hmac.new(b"secret", b"('case', 'Ann')", "sha256").hexdigest()[:12]
    cases = {expected: {"name": "Ann", "source": "old/Ann.png", "refused": "corrupt"}, "case_0": {"name": "Bo"}}
    key = {"format_version": 1, "secret": "secret", "patients": {"patient_0": "Bo"}, "cases": cases, "notes": ["a"]}
    (tmp_path / "out.key.json").write_text(json.dumps(key))
    pseudonyms = Pseudonyms(tmp_path / "out")
    assert pseudonyms.register_case("Ann", source="new/Ann.png") == expected
    pseudonyms.save(notes=["b"])
    pseudonyms.save()
    cases[expected] |= {"source": "new/Ann.png", "earlier": [{"source": "old/Ann.png"}]}
    assert read_json(pseudonyms.path) == key | {"notes": ["a", "b"]}
    assert stat.S_IMODE(pseudonyms.path.stat().st_mode) == 0o600


def test_key_is_outside_the_directory_and_never_replaced(tmp_path):
    with pytest.raises(InputError, match="outside"):
        Pseudonyms(tmp_path, tmp_path / "key.json")
    first, second = (Pseudonyms(tmp_path / name, tmp_path / "keys/key.json") for name in "ab")
    first.save()
    with pytest.raises(InputError, match="Another process"):
        second.save()
    assert Pseudonyms(tmp_path / "b", first.path).register_patient("Ann") == first.register_patient("Ann")


def test_lock_excludes_another_process_until_it_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from data_prep.utils.storage import lock_directory\n"
        "with lock_directory(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_process:
        lock_process.stdout.readline()
        with pytest.raises(InputError, match="Another process"), lock_directory(tmp_path):
            pass
        lock_process.kill()
    with pytest.raises(ZeroDivisionError), lock_directory(tmp_path):
        raise ZeroDivisionError
    with lock_directory(tmp_path):
        pass
