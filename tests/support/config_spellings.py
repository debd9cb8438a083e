"""Changes to a config.json that keep its meaning."""


def as_version_5(config):
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    config["num_local_experts"] = config.pop("num_experts")
    config["dtype"] = config.pop("torch_dtype")


def as_version_4(config):
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")


def nested(config):
    inner = dict(config)
    config.clear()
    config.update(model_type="wrapper", text_config=inner, vision_config={"depth": 2})
