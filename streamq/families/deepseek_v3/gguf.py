import math

from streamq.containers.gguf_values import boolean
from streamq.targets.gguf.architectures.rope import MAGNITUDE, yarn_of
from streamq.targets.gguf.architectures.sheet import Sheet


def describe(sheet: Sheet) -> None:
    _describe_attention(sheet)
    _describe_experts(sheet)
    _describe_yarn(sheet)


def _describe_attention(sheet: Sheet) -> None:
    config = sheet.config.at(None)
    rank = config.count("q_lora_rank") if config.values["q_lora_rank"] else 0
    # llama.cpp takes a model of these sizes for a "lite" one, and does not read its rank.
    is_lite = config.layers in (26, 27) or (config.layers, config.count("vocab_size")) == (
        48,
        128256,
    )
    if rank and is_lite:
        raise sheet.refusal(f"q_lora_rank and {config.layers} layers")
    sheet.put_count("attention.q_lora_rank", rank)
    sheet.put_count("attention.key_length", config.count("latent_and_rope_dim"))
    sheet.put_count("attention.key_length_mla", config.count("query_head_dim"))


def _describe_experts(sheet: Sheet) -> None:
    config = sheet.config
    if not config.values["n_shared_experts"]:
        raise sheet.refusal("no shared experts")
    sheet.put_count("expert_shared_count", config.count("n_shared_experts"))
    sheet.put_count("leading_dense_block_count", config.count_or_zero("first_k_dense_replace"))
    sheet.keys["expert_weights_norm"] = boolean(config.values["norm_topk_prob"])
    groups, used = config.count("n_group"), config.count("topk_group")
    if used >= groups:  # llama.cpp aborts on a choice of every group, which is no choice.
        groups = used = 1
    elif config.experts % groups or config.experts < 2 * groups:
        raise sheet.refusal(f"{config.experts} experts in {groups} groups")
    sheet.put_count("expert_group_count", groups)
    sheet.put_count("expert_group_used_count", used)


def _describe_yarn(sheet: Sheet) -> None:
    """The source scales the rotated part by YaRN's magnitude, and the scores by a gain squared.

    Given a multiplier m other than 0, llama.cpp takes the magnitude from its own key, and
    magnitude * (1 + m * ln(factor)) as the gain. With 0 the gain equals the usual magnitude.
    """
    if not (yarn := yarn_of(sheet)):
        return
    gain = yarn.gain(sheet.real("mscale_all_dim", sheet.config.values["rope_scaling"], 0.0))
    if math.isclose(gain, yarn.magnitude):
        return
    multiplier = (gain / yarn.magnitude - 1) / math.log(yarn.factor)
    sheet.put_real("rope.scaling.yarn_log_multiplier", multiplier)
    sheet.keys.pop(MAGNITUDE, None)
    if yarn.magnitude != 1:
        sheet.put_real(MAGNITUDE, yarn.magnitude)
