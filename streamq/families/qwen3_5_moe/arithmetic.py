from streamq.families.qwen3_5 import arithmetic

layer_spec = arithmetic.layer_spec
