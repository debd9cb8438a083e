from streamq.families.gguf_metadata import describe_sigmoid_routing

describe = describe_sigmoid_routing
