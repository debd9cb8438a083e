from streamq.families.gguf_metadata import Hyperparameters, describe_sections


def describe(hparams: Hyperparameters) -> None:
    describe_sections(hparams, usual=(24, 20, 20))
    tower = hparams.config.whole.get("vision_config")
    taps = tower.get("deepstack_visual_indexes", [8, 16, 24]) if isinstance(tower, dict) else []
    hparams.put_count("n_deepstack_layers", len(taps) if isinstance(taps, list) else 0)
