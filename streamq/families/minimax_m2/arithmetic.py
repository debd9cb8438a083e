from streamq.families.arithmetic.decoder import sigmoid_routing

layer_spec = sigmoid_routing
