"""The usual diffu-GRPO update, in the style of d1: a forward for each row, and logits at every position.

It runs on transformers and PEFT, and is spared d1's needless costs: it keeps the allocator's cache and makes
no fp32 copy of the logits. B rows, P prompt tokens, N completion tokens.
"""

import peft
import torch
from torch.nn import functional

from benches.rollout_model import transformers_twin


class BaselineLearner:
    def __init__(self, policy, experts, config, dtype=None):
        """Shares the policy's weights, unless `dtype` is another than theirs."""
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora = peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=targets)
        self.model = peft.get_peft_model(
            transformers_twin(policy, experts, dtype), lora, autocast_adapter_dtype=False
        )
        self.trained = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self.optimizer = torch.optim.AdamW(self.trained.values(), config.optimizer.learning_rate, fused=True)
        self.config, self.mask_id = config, policy.mask_id

    def update(self, prompts_BP, completions_BN, advantages_B):
        """One update with its old and reference passes. Completions have no end token."""
        objective = self.config.objective
        hidden_BP = torch.rand(prompts_BP.shape, device=prompts_BP.device) < objective.prompt_mask_rate
        masks_BN = torch.full_like(completions_BN, self.mask_id)
        inputs = torch.cat([prompts_BP.masked_fill(hidden_BP, self.mask_id), masks_BN], dim=1)

        def logprobs():
            logits = self.model(inputs).logits[:, prompts_BP.shape[1] :].flatten(0, 1)
            losses = functional.cross_entropy(logits, completions_BN.flatten(), reduction="none")
            return -losses.view(completions_BN.shape).float()

        with torch.no_grad():
            old_BN = logprobs()
            with self.model.disable_adapter():
                reference_BN = logprobs()
        now_BN, advantages_B1 = logprobs(), advantages_B[:, None]
        ratio_BN, gap_BN = (now_BN - old_BN).exp(), reference_BN - now_BN
        clipped_BN = ratio_BN.clamp(1 - objective.clip, 1 + objective.clip)
        gain_BN = torch.minimum(ratio_BN * advantages_B1, clipped_BN * advantages_B1)
        (objective.kl_weight * (gap_BN.exp() - gap_BN - 1) - gain_BN).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.trained.values(), self.config.optimizer.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
