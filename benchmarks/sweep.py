"""Hunts, with nothing planted, over each text architecture that Liger patches and each layer of flash-linear-attention.

python -m benchmarks.sweep [PART-OF-A-NAME ...] [--jobs N] [--sessions FOLDER]

It needs an NVIDIA GPU. A finding is either a false alarm or a fault of the library's, and has to be traced by hand.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MOST_SECONDS = 600
ARCHITECTURES = """
llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gemma4_text phi3 granite glm4 olmo2 olmo3 smollm3 exaone4 ministral
nemotron hunyuan_v1_dense falcon_h1 qwen3_5_text mixtral qwen3_moe gpt_oss llama4_text hunyuan_v1_moe qwen3_next
qwen3_5_moe_text deepseek_v2 deepseek_v3 deepseek_v4
"""
# In bf16 the weights are bf16 too. In fp16 they are float32, under autocast and a loss scaler.
LIGER = """
import sys
import torch, transformers
from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

architecture, is_half = sys.argv[1], sys.argv[2] == "fp16"
MODEL_TYPE_TO_APPLY_LIGER_FN[architecture]()
usual = transformers.AutoConfig.for_model(architecture)
sizes = dict(
    intermediate_size=512, moe_intermediate_size=128, intermediate_size_mlp=512, shared_expert_intermediate_size=128,
    num_experts=4, num_local_experts=4, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1,
    num_experts_per_tok=2, moe_topk=2, full_attention_interval=2, sliding_window=48, kv_lora_rank=64, q_lora_rank=64,
    vocab_size_per_layer_input=2048, hidden_size_per_layer_input=32, linear_num_key_heads=2, linear_num_value_heads=4,
    mamba_d_ssm=256, mamba_n_heads=4, mamba_d_state=16, mamba_chunk_size=32, o_groups=2, o_lora_rank=64,
    index_n_heads=4,
)
sizes = {name: size for name, size in sizes.items() if hasattr(usual, name)}
sizes |= dict(vocab_size=2048, hidden_size=256, num_hidden_layers=2, num_attention_heads=4, pad_token_id=0)
if "kv_lora_rank" not in sizes:
    sizes |= dict(head_dim=64, num_key_value_heads=min(2, usual.num_key_value_heads or 2))
else:
    sizes |= dict(num_key_value_heads=4)
if "linear_attention" in (getattr(usual, "layer_types", None) or ()):
    sizes["layer_types"] = ["linear_attention", "full_attention"]
config = transformers.AutoConfig.for_model(architecture, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if is_half else torch.bfloat16).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters(), 3e-4), torch.amp.GradScaler("cuda", 1024, enabled=is_half)
for step in range(3):
    tokens = torch.randint(3, 2048, (2, 96)).cuda()
    with torch.autocast("cuda", torch.float16, enabled=is_half):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
# The other layers need flash-attn or mamba-ssm, other sizes, or another layer's results.
LAYERS = """
ABCAttention BasedLinearAttention Comba CyclicFlowAttention DeltaNet ForgettingAttention GatedDeltaNet GatedDeltaNet2
GatedDeltaProduct GatedKalmaNet GatedLinearAttention GatedSlotAttention GatedSlotAttention2 HGRNAttention
HGRN2Attention IsotropicKalmanDeltaNetwork KimiDeltaAttention LightNetAttention LinearAttention LogLinearMamba2 Mamba
Mamba2 MesaNet MomAttention MomentumDeltaNet MultiScaleRetention PaTHAttention Parallax PrecondGatedDeltaNet
PrecondKDA Raven ReBasedLinearAttention RodimusAttention RWKV6Attention RWKV7Attention StickBreakingAttention
WallAttention YOCOGatedRetention
"""
FLA = """
import inspect, sys
import torch, triton

usual = triton.runtime.Autotuner.__init__
def with_one_config(tuner, *args, **kwargs):  # compiling them all takes many minutes
    usual(tuner, *args, **kwargs)
    tuner.configs = tuner.configs[:1]
triton.runtime.Autotuner.__init__ = with_one_config
import fla.layers

kind = getattr(fla.layers, sys.argv[1])
sizes = dict(hidden_size=128, num_heads=2, num_key_value_heads=2, head_dim=64, expand=1, layer_idx=0)
sizes |= dict(num_hidden_layers=2)
layer = kind(**{name: size for name, size in sizes.items() if name in inspect.signature(kind).parameters})
optimizer = torch.optim.AdamW(layer.to("cuda", torch.bfloat16).parameters())
for step in range(2):
    output = layer(torch.randn(2, 96, 128, device="cuda", dtype=torch.bfloat16))
    (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
CASES = {f"liger-{each}-{dtype}": (LIGER, each, dtype) for dtype in ("bf16", "fp16") for each in ARCHITECTURES.split()}
CASES |= {f"fla-{each}": (FLA, each) for each in LAYERS.split()}


def hunt(name, sessions):
    (script, *words), began = CASES[name], time.monotonic()
    (folder := Path(sessions, name)).mkdir(parents=True)
    (folder / "train.py").write_text(script)
    options = ["--json", "--shrink=0", "--repeat=1", "--jobs=1", f"--time-limit={MOST_SECONDS}"]
    command = [sys.executable, "-m", "kbisect", "run", *options, "--", sys.executable, "train.py", *words]
    environment = os.environ | {"LIGER_FUSED_MOE_AUTOTUNE": "0", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    (folder / "result.json").write_bytes(done.stdout)
    result = {"outcome": "error", "findings": []} | json.loads(done.stdout)
    said = [f"{', '.join(each['changes'])}: {each['detail']}" for each in result["findings"]]
    lines = said or (result.get("reason") or result.get("error") or "").splitlines()[-1:]
    print(f"{result['outcome']:<15}{name} ({time.monotonic() - began:.0f} s)", *lines, sep="\n    ", flush=True)
    return result["outcome"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--sessions", help="Keep the sessions here.")
    arguments = parser.parse_args()
    names = [name for part in arguments.parts or [""] for name in CASES if part in name]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        print(dict(Counter(pool.map(lambda name: hunt(name, arguments.sessions or scratch), dict.fromkeys(names)))))
