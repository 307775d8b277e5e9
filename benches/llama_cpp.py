"""llama.cpp as a peer: a policy's weights as GGUF, timed by its own llama-bench. Needs `pip install gguf`.

A denoising step of a row is one pass over its prompt and canvas. llama-bench makes logits for one position
and draws nothing, so it does less than a step of ours.
"""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from canvasanneal.models.joints import stored_views

# Those for which it has matrix kernels of their own on some CPU, and the two of 16 bits.
FORMATS = ["Q4_0", "Q4_K", "IQ4_NL", "MXFP4_MOE", "Q8_0", "F16", "BF16"]
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
}


@dataclass(frozen=True)
class Peer:
    programs: Path
    scratch: Path
    tokens: int

    def seconds(self, policy, formats, flash=("on", "off"), *, repeats):
        """The best time of a pass, by format and by whether flash attention is on."""
        source, model, threads = (
            self.scratch / "f16.gguf",
            self.scratch / "model.gguf",
            torch.get_num_threads(),
        )
        write_gguf(policy, source)
        best = {}
        for name in formats:
            self._run("llama-quantize", "--pure", source, model, name, threads)
            for setting in flash:
                sizes = "-p", self.tokens, "-ub", self.tokens, "-n", 0, "-r", repeats
                options = "-t", threads, "-ngl", 0, "-fa", setting, "-o", "json"
                (result,) = json.loads(self._run("llama-bench", "-m", model, *sizes, *options))
                best[name, setting] = min(result["samples_ns"]) / 1e9
        source.unlink()
        model.unlink()
        return best

    def _run(self, program, *arguments):
        command = [self.programs / program, *map(str, arguments)]
        its_own = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
        done = subprocess.run(command, env=its_own, capture_output=True, text=True)
        assert done.returncode == 0, f"{program} failed: {done.stderr[-2000:]}"
        return done.stdout


def write_gguf(policy, path):
    """A LLaDA-MoE without its adapter or a tokenizer. Norms and routers are fp32, as llama.cpp keeps them."""
    from gguf import GGUFWriter

    shape, writer = policy.shape, GGUFWriter(path, "llada-moe")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_context_length(shape.max_length)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.top_k)
    writer.add_feed_forward_length(shape.top_k * shape.mlp_width)
    writer.add_expert_feed_forward_length(shape.mlp_width)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_freq_base(shape.rotary.theta)
    writer.add_causal_attention(False)
    for name, weight in _tensors(policy):
        dtype = torch.float32 if weight.ndim == 1 or name.endswith("gate_inp") else torch.float16
        writer.add_tensor(f"{name}.weight", weight.detach().to(dtype).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(policy):
    yield "token_embd", policy.embed_tokens.weight
    yield "output_norm", policy.norm.weight
    yield "output", policy.lm_head.weight
    weights = stored_views(policy)
    for index, layer in enumerate(policy.layers):
        for theirs, own in _LAYER_NAMES.items():
            yield f"blk.{index}.{theirs}", weights[f"layers.{index}.{own}.weight"]
        experts = layer.mlp.experts
        for projection, weight in experts.split(experts.gate_up, experts.down).items():
            yield f"blk.{index}.ffn_{projection.removesuffix('_proj')}_exps", weight
