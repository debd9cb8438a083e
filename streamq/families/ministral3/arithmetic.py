from streamq.families.arithmetic.decoder import decoder

layer_spec = decoder
