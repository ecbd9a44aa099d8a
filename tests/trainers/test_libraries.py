"""Each library is optional, and a version is either tested or refused."""

import overlays
import pytest
import support


@pytest.mark.slow
@pytest.mark.network
def test_the_oldest_transformers(tmp_path):
    report = overlays.run_tests(overlays.OLDEST_TRANSFORMERS, "test_families.py", tmp_path)
    assert " passed" in report and "skipped" not in report


@pytest.mark.slow
@pytest.mark.network
def test_megatron_core(tmp_path):
    report = overlays.run_tests(overlays.MEGATRON, "with_megatron.py", tmp_path)
    assert " passed" in report and "skipped" not in report


def test_a_library_is_imported_only_when_asked_for_and_a_wrong_one_is_named():
    code = """
    import importlib, types, pytest
    assert not {"torch", "transformers", "accelerate", "trl", "lightning", "jax"} & {*sys.modules}

    def refused(module, said):
        with pytest.raises(batchring.Error, match=said) as raised:
            importlib.import_module(module)
        assert isinstance(raised.value, ImportError)

    sys.modules["lightning"] = None
    refused("batchring.lightning", "needs lightning.*pip install 'lightning>=2.6,<3'")
    for version in ["4.57.1", "6.0.0.dev0"]:
        sys.modules["transformers"] = types.SimpleNamespace(__version__=version)
        refused("batchring.hf", f"does not support transformers {version}: pip install")
    del sys.modules["transformers"]

    sys.modules["trl"] = types.SimpleNamespace(__version__="0.23.1")
    import batchring.hf, transformers
    with pytest.raises(batchring.Error, match="SFTTrainer does not support trl 0.23.1"):
        batchring.hf.SFTTrainer
    sys.modules["transformers"].__version__ = "4.57.6"
    with pytest.raises(batchring.Error, match="Trainer does not support transformers 4.57.6"):
        batchring.hf.Trainer
    """
    support.run(*support.python_command(code))
