"""The weights of each family's vision tower, under the names that its maker publishes.

Each function takes the vision config, the checkpoint's root, and the language model's width.
"""

from catalogue.decoders import LAYER_NORMS, SANDWICH_NORMS


def _square(module, names, size, bias=False):
    for name in names.split():
        module.matrix(name, size, size, bias=bias)


def _mlp(module, names, size, width, out=None, bias=False):
    *ups, down = names.split()
    for name in ups:
        module.matrix(name, width, size, bias=bias)
    module.matrix(down, out or size, width, bias=bias)


def qwen(v, root, text_width):
    tower, size = root["model.visual"], v.hidden_size
    patch = v.in_channels, v.temporal_patch_size, v.patch_size, v.patch_size
    tower.matrix("patch_embed.proj", size, *patch, bias=True)
    tower.matrix("pos_embed", v.num_position_embeddings, size)
    for number in range(v.depth):
        block = tower["blocks"][number]
        block.norms("norm1 norm2", size, bias=True)
        block.matrix("attn.qkv", 3 * size, size, bias=True)
        block.matrix("attn.proj", size, size, bias=True)
        _mlp(block["mlp"], "linear_fc1 linear_fc2", size, v.intermediate_size, bias=True)
    merged = size * v.spatial_merge_size**2
    deep = [f"deepstack_merger_list.{n}" for n in range(len(v.deepstack_visual_indexes))]
    for name in ("merger", *deep):
        tower[name].norms("norm", merged if name in deep else size, bias=True)
        _mlp(tower[name], "linear_fc1 linear_fc2", merged, merged, text_width, bias=True)


def gemma3(v, root, text_width):
    tower, size = root["vision_tower.vision_model"], v.hidden_size
    tower.matrix("embeddings.patch_embedding", size, 3, v.patch_size, v.patch_size, bias=True)
    tower.matrix("embeddings.position_embedding", (v.image_size // v.patch_size) ** 2, size)
    for number in range(v.num_hidden_layers):
        layer = tower["encoder.layers"][number]
        layer.norms("layer_norm1 layer_norm2", size, bias=True)
        _square(layer["self_attn"], "q_proj k_proj v_proj out_proj", size, bias=True)
        _mlp(layer["mlp"], "fc1 fc2", size, v.intermediate_size, bias=True)
    tower.norms("post_layernorm", size, bias=True)
    root.tensor("multi_modal_projector.mm_input_projection_weight", size, text_width)
    root.norms("multi_modal_projector.mm_soft_emb_norm", size, centre=0)


def gemma4(v, root, text_width):
    tower, size = root["model.vision_tower"], v.hidden_size
    tower.tensor("std_bias", size)
    tower.tensor("std_scale", size, centre=1)
    tower.tensor("patch_embedder.position_embedding_table", 2, v.position_embedding_size, size)
    tower.matrix("patch_embedder.input_proj", size, 3 * v.patch_size**2)
    for number in range(v.num_hidden_layers):
        layer = tower["encoder.layers"][number]
        layer.norms(SANDWICH_NORMS, size)
        _square(layer["self_attn"], " ".join(f"{x}_proj.linear" for x in "qkvo"), size)
        layer["self_attn"].norms("q_norm", v.head_dim)
        layer["self_attn"].norms(
            "k_norm", v.head_dim, centre=v.head_dim**-0.5
        )  # The scores' scale.
        names = "gate_proj.linear up_proj.linear down_proj.linear"
        _mlp(layer["mlp"], names, size, v.intermediate_size)
    root.matrix("model.embed_vision.embedding_projection", text_width, size)


def gemma4_unified(v, root, text_width):
    embedder, size = root["model.vision_embedder"], v.mm_embed_dim
    pixels = 3 * (v.patch_size * v.pooling_kernel_size) ** 2
    embedder.norms("patch_ln1", pixels, bias=True)
    embedder.matrix("patch_dense", size, pixels, bias=True)
    embedder.norms("patch_ln2 pos_norm", size, bias=True)
    embedder.tensor("pos_embedding", v.mm_posemb_size, 2, size)
    root.matrix("model.embed_vision.embedding_projection", text_width, v.output_proj_dims)


def pixtral(v, root, text_width):
    tower, projector, size = root["vision_tower"], root["multi_modal_projector"], v.hidden_size
    tower.matrix("patch_conv", size, 3, v.patch_size, v.patch_size)
    tower.norms("ln_pre", size)
    for number in range(v.num_hidden_layers):
        layer = tower["transformer.layers"][number]
        layer.norms("attention_norm ffn_norm", size)
        _square(layer["attention"], "q_proj k_proj v_proj o_proj", size)
        _mlp(layer["feed_forward"], "gate_proj up_proj down_proj", size, v.intermediate_size)
    projector.norms("norm", size)
    projector.matrix("patch_merger.merging_layer", size, 4 * size)
    _mlp(projector, "linear_1 linear_2", size, text_width, text_width)


def llama4(v, root, text_width):
    tower, size = root["vision_model"], v.hidden_size
    tower.tensor("class_embedding", size)
    tower.tensor("positional_embedding_vlm", (v.image_size // v.patch_size) ** 2 + 1, size)
    tower.matrix("patch_embedding.linear", size, 3 * v.patch_size**2)
    tower.norms("layernorm_pre layernorm_post", size, bias=True)
    for number in range(v.num_hidden_layers):
        layer = tower["model.layers"][number]
        layer.norms(LAYER_NORMS, size, bias=True)
        _square(layer["self_attn"], "q_proj k_proj v_proj o_proj", size, bias=True)
        _mlp(layer["mlp"], "fc1 fc2", size, v.intermediate_size, bias=True)
    sizes = v.intermediate_size, v.projector_input_dim, v.projector_output_dim
    _mlp(tower["vision_adapter.mlp"], "fc1 fc2", *sizes)
    root.matrix("multi_modal_projector.linear_1", text_width, v.vision_output_dim)


def kimi(v, root, text_width):
    """Kimi-K3's has no biases, wider attention, and its projector's norm last."""
    tower, projector, size = root["vision_tower"], root["mm_projector"], v.vt_hidden_size
    bias, inner = v.mm_projector_type == "patchmerger", getattr(v, "qkv_hidden_size", size)
    tower.matrix("patch_embed.proj", size, 3, v.patch_size, v.patch_size, bias=bias)
    tower.tensor("patch_embed.pos_emb.weight", v.init_pos_emb_height, v.init_pos_emb_width, size)
    for number in range(v.vt_num_hidden_layers):
        block = tower["encoder.blocks"][number]
        block.norms("norm0 norm1", size, bias=bias)
        block.matrix("wqkv", 3 * inner, size, bias=bias)
        block.matrix("wo", size, inner, bias=bias)
        _mlp(block["mlp"], "fc0 fc1", size, v.vt_intermediate_size, bias=bias)
    tower.norms("encoder.final_layernorm", size, bias=bias)
    _mlp(projector, "proj.0 proj.2", 4 * size, 4 * size, text_width, bias=bias)
    if bias:
        projector.norms("pre_norm", size, bias=True)
    else:
        projector.norms("post_norm", text_width)


def minimax_m3(c, root, width):
    size, tower = c.hidden_size, root["vision_tower.vision_model"]
    tower.matrix("embeddings.patch_embedding", size, 3, 2, c.patch_size, c.patch_size)
    tower.norms("pre_layrnorm", size, bias=True)
    for number in range(c.num_hidden_layers):
        layer = tower["encoder.layers"][number]
        layer.norms("layer_norm1 layer_norm2", size, bias=True)
        for name in ("q", "k", "v", "out"):
            layer.matrix(f"self_attn.{name}_proj", size, size, bias=True)
        layer.matrix("mlp.fc1", c.intermediate_size, size, bias=True)
        layer.matrix("mlp.fc2", size, c.intermediate_size, bias=True)
    for name, columns in ("multi_modal_projector", size), ("patch_merge_mlp", 4 * width):
        root.matrix(f"{name}.linear_1", width, columns, bias=True)
        root.matrix(f"{name}.linear_2", width, width, bias=True)
