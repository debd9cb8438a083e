from streamq.families.arithmetic.decoder import decoder

layer_spec = decoder
SEARCH_IS_DEFAULT = True  # docs/reference/quality.md has measured that it helps, on a real model.
