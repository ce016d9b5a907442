from pipeline.planning.fingerprint import CaseFingerprint
from pipeline.planning.planner import choose_settings

FINGERPRINT = CaseFingerprint([50, 200, 200], [3, 1, 1], [36.0], [-20, 80], "SPL", {}, "", [[10, 60]])


def make_plan(fingerprint=FINGERPRINT, flop=1e13, **overrides):
    base = {"modality": "ct", "labels": ["a"], "label_values": [1], "axes": "SPL", "architecture": "dpunet"}
    return choose_settings([fingerprint], flop=flop, **base | overrides)
