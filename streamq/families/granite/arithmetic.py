from streamq.families.granitemoe import arithmetic

layer_spec = arithmetic.layer_spec
LAID_OUT_AS = "llama"
