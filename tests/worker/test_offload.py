"""Real pages through the lower tiers."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from pypto_serving import LLM, EngineConfig, SamplingParams
from pypto_serving.core.request import NewRequest
from pypto_serving.worker.startup import start_engine
from support.checkpoints import edit_json

PROMPT = [(index * index) % 250 for index in range(70)]
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def generate(folder, store, **options):
    options = dict(backend="cpu", dtype="float32", kernels="torch", kv_offload_dir=store) | options
    with LLM(folder, **options) as llm:
        return llm.generate(PROMPT, GREEDY)[0]


def test_a_copy_of_the_model_finds_the_stored_pages(tiny_qwen3, tmp_path):
    cold = generate(tiny_qwen3, tmp_path / "kv")
    warm = generate(shutil.copytree(tiny_qwen3, tmp_path / "copy"), tmp_path / "kv")
    assert (cold.num_cached_tokens, warm.num_cached_tokens, warm.token_ids) == (0, 64, cold.token_ids)


def change_one_weight(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.weight"][77, 5] += 1
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (change_one_weight, {}),
        (lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 1e4}), {}),
        (lambda folder: edit_json(folder / "config.json", rope_scaling={"type": "yarn", "factor": 2}), {}),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3), {}),
        (lambda folder: None, dict(dtype="float16")),
        (lambda folder: None, dict(block_size=32)),
        (lambda folder: None, dict(num_layers_override=1)),
        (lambda folder: None, dict(load_format="dummy")),
    ],
)
def test_whatever_changes_the_kv_values_changes_the_key(tiny_qwen3, tmp_path, change, options, caplog):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
    generate(folder, tmp_path / "kv", dtype="bfloat16")
    change(folder)
    assert generate(folder, tmp_path / "kv", **dict(dtype="bfloat16") | options).num_cached_tokens == 0
    assert "damaged" not in caplog.text


def test_swap_and_restore_through_the_kernels(platform, tiny_qwen3):
    config = EngineConfig(
        model=tiny_qwen3, platform=platform, num_layers_override=1, block_size=16, num_kv_pages=4, max_num_seqs=2
    )
    engine = start_engine(config, tiny_qwen3)

    def run(*prompts):
        tokens = [[] for _ in prompts]
        for index, prompt in enumerate(prompts):
            engine.add(NewRequest(index, prompt, GREEDY))
        while engine.has_work:
            for output in engine.step():
                tokens[output.request_id] += output.token_ids
        return tokens

    first, second = PROMPT[:31], PROMPT[31:61]
    (alone,) = run(second)
    run(PROMPT[5:55])  # evicts it
    assert run(second) == [alone]
    assert engine.stats.hit_tokens["host"] == 16
    assert engine.reset_prefix_cache()
    assert run(first, second)[1] == alone
    assert engine.stats.swap_in_pages > 0
    engine.close()
