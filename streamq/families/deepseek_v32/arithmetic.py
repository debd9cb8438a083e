"""The probes are fewer than an indexer picks, so it changes nothing."""

from streamq.families.deepseek_v3 import arithmetic

layer_spec = arithmetic.layer_spec
