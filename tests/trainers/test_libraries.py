"""Each library is optional, and a version is either tested or refused."""

import overlays
import pytest
import support

TRAINERS = [
    "test_hf_trainer.py::test_it_resumes_without_replay",
    "test_sft_trainer.py::test_it_trains_as_on_documents_alone_and_resumes",
    "test_sft_trainer.py::test_a_routers_loss_weighs_the_same_however_a_step_is_cut[SFTTrainer]",
]
# Importing takes most of a process's time, so libraries that can share one do.
ENVIRONMENTS = {
    "oldest transformers": ([overlays.OLDEST_TRANSFORMERS], ["test_families.py"]),
    "LLaMA-Factory's pins": ([overlays.LLAMA_FACTORY], TRAINERS),
    "axolotl": ([overlays.AXOLOTL], [*TRAINERS[1:], "with_axolotl.py"]),
    "pre-trainers": (
        [overlays.MEGATRON, overlays.TITAN, overlays.LITGPT],
        ["with_titan.py", "with_litgpt.py", "with_megatron.py", "with_bridge.py"],
    ),
}


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_in_another_environment(tmp_path, name):
    libraries, tests = ENVIRONMENTS[name]
    overlays.run_tests(libraries, tmp_path, *tests)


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
    for adapter, module, package in [
        ("titan", "torchtitan", "torchtitan"),
        ("axolotl", "axolotl", "axolotl"),
        ("megatron_bridge", "megatron.bridge", "megatron-bridge"),
    ]:
        refused(f"batchring.{adapter}", f"needs {module}.*pip install '{package}>=")
        sys.modules[module] = types.SimpleNamespace(__version__="0.3.0")
        refused(f"batchring.{adapter}", f"does not support {module} 0.3.0")
        del sys.modules[module]

    sys.modules["trl"] = types.SimpleNamespace(__version__="0.23.1")
    import batchring.hf, transformers
    with pytest.raises(batchring.Error, match="SFTTrainer does not support trl 0.23.1"):
        batchring.hf.SFTTrainer
    sys.modules["transformers"].__version__ = "4.57.6"
    with pytest.raises(batchring.Error, match="Trainer does not support transformers 4.57.6"):
        batchring.hf.Trainer
    """
    support.run(*support.python_command(code))
