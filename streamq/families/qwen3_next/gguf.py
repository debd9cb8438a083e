from streamq.families.gguf_architecture import Placed
from streamq.families.qwen3_5.gguf import describe_mixers
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight

describe = describe_mixers


def place(name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
    """llama.cpp has all the queries, all the keys and all the values, and the gates apart."""
    if key != "mixer_qkv":
        return {name: [weight]}
    groups, size = config.count("linear_num_key_heads"), config.count("linear_value_head_dim")
    sharing = config.count("linear_num_value_heads") // groups
    period = 2 + 2 * sharing

    def heads(first: int, count: int) -> list[int]:
        return [group * period + first + own for group in range(groups) for own in range(count)]

    return {
        name: weight.blocks(size, [*heads(0, 1), *heads(1, 1), *heads(2, sharing)]),
        name.replace("attn_qkv", "attn_gate"): weight.blocks(size, heads(2 + sharing, sharing)),
    }
