from tests.pipeline.outputs.conftest import ct

__all__ = ["ct"]
