"""The DICOM reader, and the writers of SEG and RTSTRUCT. Start at ``series.group``."""
