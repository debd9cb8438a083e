"""The weights of each family's language model, under the names that its maker publishes.

Each function takes the text config, and the module that holds the embedding and the layers.
"""

from types import SimpleNamespace

LAYER_NORMS = "input_layernorm post_attention_layernorm"
SANDWICH_NORMS = f"{LAYER_NORMS} pre_feedforward_layernorm post_feedforward_layernorm"
NUMBERED = "w1 w3 w2"


def _layers(c, model, extra=0, norms=LAYER_NORMS, centre=1):
    """Adds the embedding and the norms. A centre of 0 is for norms that add 1 to their weight."""
    spread = c.hidden_size**-0.5 if c.model_type.startswith("gemma") else 1  # Gemma scales it up.
    model.tensor("embed_tokens.weight", c.vocab_size, c.hidden_size, spread=spread)
    model.norms("norm", c.hidden_size, centre)
    for number in range(c.num_hidden_layers + extra):
        model["layers"][number].norms(norms, c.hidden_size, centre)
        yield number, model["layers"][number]


def _attention(c, module, projections="qkvo", biases="", gated=False, value_dim=None, **sizes):
    c = SimpleNamespace(**vars(c) | sizes)
    size = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    shapes = {
        "q": (c.num_attention_heads * size * (1 + gated), c.hidden_size),
        "k": (c.num_key_value_heads * size, c.hidden_size),
        "v": (c.num_key_value_heads * (value_dim or size), c.hidden_size),
        "o": (c.hidden_size, c.num_attention_heads * (value_dim or size)),
    }
    for letter in projections:
        gain = 2 if letter == "o" else 1  # Attention averages its values, which shrinks them.
        module.linear(f"{letter}_proj", *shapes[letter], bias=letter in biases, gain=gain)


def _latent_attention(c, module):
    heads, rope = c.num_attention_heads, c.qk_rope_head_dim
    module.linear("q_a_proj", c.q_lora_rank, c.hidden_size)
    module.norms("q_a_layernorm", c.q_lora_rank)
    module.linear("q_b_proj", heads * (c.qk_nope_head_dim + rope), c.q_lora_rank, gain=0.7)
    module.linear("kv_a_proj_with_mqa", c.kv_lora_rank + rope, c.hidden_size)
    module.norms("kv_a_layernorm", c.kv_lora_rank)
    module.linear("kv_b_proj", heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank)
    module.linear("o_proj", c.hidden_size, heads * c.v_head_dim)


def _biased_router(module, experts, hidden, bias="gate.e_score_correction_bias", dtype="BF16"):
    module.matrix("gate", experts, hidden, dtype=dtype)
    module.tensor(bias, experts, dtype="F32")


def _prediction_inputs(c, layer):
    layer.norms("enorm hnorm", c.hidden_size)
    layer.matrix("eh_proj", c.hidden_size, 2 * c.hidden_size)


def llama(c, model):
    for _, layer in _layers(c, model):
        _attention(c, layer["self_attn"])
        if experts := getattr(c, "num_local_experts", 0):
            layer["block_sparse_moe"].matrix("gate", experts, c.hidden_size)
            layer["block_sparse_moe"].experts(experts, c.hidden_size, c.intermediate_size, NUMBERED)
        else:
            layer["mlp"].mlp(c.hidden_size, c.intermediate_size)


def llama4(c, model):
    for _, layer in _layers(c, model):
        _attention(c, layer["self_attn"])
        block, sizes = layer["feed_forward"], (c.hidden_size, c.intermediate_size)
        block.matrix("router", c.num_local_experts, c.hidden_size)
        block["shared_expert"].mlp(*sizes)
        block.fused_experts(c.num_local_experts, *sizes, transposed=True)


def _qwen_feedforward(c, mlp, fused, transposed=False):
    if not hasattr(c, "num_experts"):
        mlp.mlp(c.hidden_size, c.intermediate_size)
        return
    mlp.matrix("gate", c.num_experts, c.hidden_size)
    if fused:
        mlp.fused_experts(c.num_experts, c.hidden_size, c.moe_intermediate_size, transposed)
    else:
        mlp.experts(c.num_experts, c.hidden_size, c.moe_intermediate_size)
    if hasattr(c, "shared_expert_intermediate_size"):
        mlp["shared_expert"].mlp(c.hidden_size, c.shared_expert_intermediate_size)
        mlp.matrix("shared_expert_gate", 1, c.hidden_size)


def qwen3(c, model):
    for _, layer in _layers(c, model):
        _attention(c, layer["self_attn"])
        layer["self_attn"].norms("q_norm k_norm", c.head_dim)
        _qwen_feedforward(c, layer["mlp"], c.model_type == "qwen3_vl_moe_text", transposed=True)


def qwen3_5(c, model):
    """And Qwen3-Next, which joins the projections of its linear attention."""
    is_next, hidden = c.model_type == "qwen3_next", c.hidden_size
    heads = c.linear_num_value_heads
    values = heads * c.linear_value_head_dim
    mixed = 2 * c.linear_num_key_heads * c.linear_key_head_dim + values

    def full_attention(layer):
        _attention(c, layer["self_attn"], gated=True)
        layer["self_attn"].norms("q_norm k_norm", c.head_dim, centre=0)

    for number, layer in _layers(c, model, centre=0):
        _qwen_feedforward(c, layer["mlp"], fused=not (is_next or c.is_quantized))
        if (number + 1) % c.full_attention_interval == 0:
            full_attention(layer)
            continue
        mixer = layer["linear_attn"]
        if is_next:
            mixer.linear("in_proj_qkvz", mixed + values, hidden)
            mixer.matrix("in_proj_ba", 2 * heads, hidden)
        else:
            mixer.linear("in_proj_qkv", mixed, hidden)
            mixer.linear("in_proj_z", values, hidden)
            mixer.matrix("in_proj_a", heads, hidden)
            mixer.matrix("in_proj_b", heads, hidden)
        mixer.matrix("conv1d", mixed, 1, c.linear_conv_kernel_dim)
        mixer.tensor("A_log", heads, spread=0.5, centre=-2, dtype="F32")
        mixer.tensor("dt_bias", heads)
        mixer.norms("norm", c.linear_value_head_dim, dtype="F32")
        mixer.linear("out_proj", hidden, values)
    mtp = c.root["mtp"]
    mtp.matrix("fc", hidden, 2 * hidden)
    mtp.norms("norm pre_fc_norm_embedding pre_fc_norm_hidden", hidden, centre=0)
    mtp["layers.0"].norms(LAYER_NORMS, hidden, centre=0)
    full_attention(mtp["layers.0"])
    _qwen_feedforward(c, mtp["layers.0.mlp"], fused=False)


def deepseek_v3(c, model):
    """And those that share its experts: DeepSeek-V3.2, Kimi-K2, GLM-4.5 and GLM-5."""
    hidden = c.hidden_size
    shared = [n for n, kind in enumerate(getattr(c, "indexer_types", [])) if kind == "shared"]
    for number, layer in _layers(c, model, c.num_nextn_predict_layers):
        attention, mlp = layer["self_attn"], layer["mlp"]
        if c.model_type == "glm4_moe":
            _attention(c, attention, biases="qkv")
            attention.norms("q_norm k_norm" * c.use_qk_norm, c.head_dim)
        else:
            _latent_attention(c, attention)
        if hasattr(c, "index_n_heads") and number not in shared:
            attention.linear("indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
            attention.linear("indexer.wk", c.index_head_dim, hidden)
            attention.norms("indexer.k_norm", c.index_head_dim, bias=True)
            attention.matrix("indexer.weights_proj", c.index_n_heads, hidden)
        if number < c.first_k_dense_replace:
            mlp.mlp(hidden, c.intermediate_size)
        else:
            _biased_router(mlp, c.n_routed_experts, hidden)
            mlp.experts(c.n_routed_experts, hidden, c.moe_intermediate_size)
            mlp["shared_experts"].mlp(hidden, c.n_shared_experts * c.moe_intermediate_size)
        if number >= c.num_hidden_layers:
            _prediction_inputs(c, layer)
            layer.norms("shared_head.norm", hidden)
            if c.model_type != "glm_moe_dsa":
                layer.matrix("embed_tokens", c.vocab_size, hidden)
                layer.matrix("shared_head.head", c.vocab_size, hidden)


def deepseek_v4(c, model):
    hidden, heads, streams = c.hidden_size, c.num_attention_heads, c.hc_mult

    def connections(module, name, mixes, scales):
        wide = streams * hidden
        module.tensor(f"hc_{name}_fn", mixes, wide, spread=wide**-0.5, dtype="F32")
        module.tensor(f"hc_{name}_base", mixes, dtype="F32")
        module.tensor(f"hc_{name}_scale", scales, centre=0.5, dtype="F32")

    def compressor(module, ratio, size):
        wide = size * (2 if ratio == 4 else 1)
        module.matrix("wkv", wide, hidden)
        module.matrix("wgate", wide, hidden)
        module.tensor("ape", ratio, wide, dtype="F32")
        module.norms("norm", size)

    model.tensor("embed.weight", c.vocab_size, hidden, spread=1)
    mtp = model["mtp.0"]
    mtp.linear("e_proj", hidden, hidden)
    mtp.linear("h_proj", hidden, hidden)
    mtp.norms("enorm hnorm", hidden)
    for module in (model, mtp):
        connections(module, "head", streams, 1)
        module.norms("norm", hidden)
    layers = [*(model["layers"][number] for number in range(c.num_hidden_layers)), mtp]
    for number, (layer, ratio) in enumerate(zip(layers, c.compress_ratios, strict=True)):
        layer.norms("attn_norm ffn_norm", hidden)
        for name in ("attn", "ffn"):
            connections(layer, name, (2 + streams) * streams, 3)
        attention, ffn = layer["attn"], layer["ffn"]
        attention.linear("wq_a", c.q_lora_rank, hidden)
        attention.norms("q_norm", c.q_lora_rank)
        attention.linear("wq_b", heads * c.head_dim, c.q_lora_rank)
        attention.linear("wkv", c.head_dim, hidden)
        attention.norms("kv_norm", c.head_dim)
        attention.tensor("attn_sink", heads, spread=1, dtype="F32")
        attention.linear("wo_a", c.o_groups * c.o_lora_rank, heads * c.head_dim // c.o_groups)
        attention.linear("wo_b", hidden, c.o_groups * c.o_lora_rank)
        if ratio:
            compressor(attention["compressor"], ratio, c.head_dim)
        if ratio == 4:
            compressor(attention["indexer.compressor"], ratio, c.index_head_dim)
            attention.linear("indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
            attention.matrix("indexer.weights_proj", c.index_n_heads, hidden)
        if number < c.num_hash_layers:
            ffn.matrix("gate", c.n_routed_experts, hidden)
            table = c.vocab_size, c.num_experts_per_tok
            ffn.tensor("gate.tid2eid", *table, spread=c.n_routed_experts, dtype="I64")
        else:
            _biased_router(ffn, c.n_routed_experts, hidden, "gate.bias")
        ffn.experts(c.n_routed_experts, hidden, c.moe_intermediate_size, NUMBERED)
        ffn["shared_experts"].mlp(hidden, c.moe_intermediate_size, NUMBERED)


def kimi_k3(c, model):
    hidden, delta = c.hidden_size, SimpleNamespace(**c.linear_attn_config)
    wide, latent = delta.num_heads * delta.head_dim, c.routed_expert_hidden_size

    def residual_score(module, name):
        module.matrix(f"{name}_res_proj", 1, hidden)
        module.norms(f"{name}_res_norm", hidden)

    residual_score(model, "output_attn")
    for number, layer in _layers(c, model):
        residual_score(layer, "self_attention")
        residual_score(layer, "mlp")
        attention, block = layer["self_attn"], layer["block_sparse_moe"]
        if number + 1 in delta.kda_layers:
            for letter in "qkv":
                attention.linear(f"{letter}_proj", wide, hidden)
                attention.matrix(f"{letter}_conv1d", wide, 1, delta.short_conv_kernel_size)
            attention.linear("f_a_proj", delta.head_dim, hidden)
            attention.linear("f_b_proj", wide, delta.head_dim)
            attention.linear("b_proj", delta.num_heads, hidden)
            attention.linear("g_proj", wide, hidden)
            attention.tensor("A_log", delta.head_dim, spread=0.5, dtype="F32")
            attention.tensor("dt_bias", wide, dtype="F32")
            attention.norms("o_norm", delta.head_dim)
            attention.linear("o_proj", hidden, wide)
        else:
            _latent_attention(c, attention)
            attention.linear("g_proj", c.num_attention_heads * c.v_head_dim, hidden)
        if number < c.first_k_dense_replace:
            layer["mlp"].mlp(hidden, c.intermediate_size)
            continue
        _biased_router(block, c.num_experts, hidden)
        block.experts(c.num_experts, latent, c.moe_intermediate_size, NUMBERED)
        block["shared_experts"].mlp(hidden, c.num_shared_experts * c.moe_intermediate_size)
        block.mlp(hidden, latent, "routed_expert_down_proj routed_expert_up_proj")
        block.norms("routed_expert_norm", latent)


def _minimax_experts(c, block):
    _biased_router(block, c.num_local_experts, c.hidden_size, "e_score_correction_bias", "F32")
    block.experts(c.num_local_experts, c.hidden_size, c.intermediate_size, NUMBERED)


def minimax_m2(c, model):
    for _, layer in _layers(c, model):
        _attention(c, layer["self_attn"])
        layer["self_attn"].norms("q_norm", c.num_attention_heads * c.head_dim)
        layer["self_attn"].norms("k_norm", c.num_key_value_heads * c.head_dim)
        _minimax_experts(c, layer["block_sparse_moe"])


def minimax_m3(c, model):
    hidden, sparse = c.hidden_size, SimpleNamespace(**c.sparse_attention_config)
    for number, layer in _layers(c, model, centre=0):
        attention, size = layer["self_attn"], sparse.sparse_index_dim
        _attention(c, attention)
        attention.norms("q_norm k_norm", c.head_dim, centre=0)
        if sparse.sparse_attention_freq[number]:
            attention.linear("index_q_proj", sparse.sparse_num_index_heads * size, hidden)
            attention.linear("index_k_proj", size, hidden)
            attention.norms("index_q_norm index_k_norm", size, centre=0)
        if c.moe_layer_freq[number]:
            _minimax_experts(c, layer["block_sparse_moe"])
            layer["block_sparse_moe.shared_experts"].mlp(hidden, c.shared_intermediate_size)
        else:
            layer["mlp"].mlp(hidden, c.dense_intermediate_size)


def mimo_v2_flash(c, model):
    def attention(layer, slides):
        heads = c.swa_num_key_value_heads if slides else c.num_key_value_heads
        _attention(c, layer["self_attn"], value_dim=c.v_head_dim, num_key_value_heads=heads)
        if slides:
            layer.tensor("self_attn.attention_sink_bias", c.num_attention_heads, spread=1)

    for number, layer in _layers(c, model):
        attention(layer, c.hybrid_layer_pattern[number])
        if c.moe_layer_freq[number]:
            _biased_router(layer["mlp"], c.n_routed_experts, c.hidden_size)
            layer["mlp"].experts(c.n_routed_experts, c.hidden_size, c.moe_intermediate_size)
        else:
            layer["mlp"].mlp(c.hidden_size, c.intermediate_size)
    for number in range(3):  # Its config does not mention them.
        layer = model["mtp.layers"][number]
        _prediction_inputs(c, layer)
        layer.norms("input_layernorm pre_mlp_layernorm final_layernorm", c.hidden_size)
        attention(layer, slides=True)
        layer["mlp"].mlp(c.hidden_size, c.intermediate_size)


def gpt_oss(c, model):
    experts, hidden, width = c.num_local_experts, c.hidden_size, c.intermediate_size
    for _, layer in _layers(c, model):
        _attention(c, layer["self_attn"], biases="qkvo")
        layer.tensor("self_attn.sinks", c.num_attention_heads, spread=1)
        layer.matrix("mlp.router", experts, hidden, bias=True)
        block = layer["mlp.experts"]
        for name, shape in {
            "gate_up_proj": (2 * width, hidden),
            "down_proj": (hidden, width),
        }.items():
            block.stack(name, experts, *shape, transposed=True, linear=block.prefix + name)
            block.tensor(f"{name}_bias", experts, shape[0])


def gemma3(c, model):
    for _, layer in _layers(c, model, norms=SANDWICH_NORMS, centre=0):
        _attention(c, layer["self_attn"])
        layer["self_attn"].norms("q_norm k_norm", c.head_dim, centre=0)
        layer["mlp"].mlp(c.hidden_size, c.intermediate_size)


def gemma4(c, model):
    hidden = c.hidden_size
    for number, layer in _layers(c, model, norms=SANDWICH_NORMS):
        attention, size = layer["self_attn"], c.head_dim
        if c.layer_types[number] == "full_attention":
            size, heads = c.global_head_dim, c.num_global_key_value_heads
            _attention(c, attention, "qko", head_dim=size, num_key_value_heads=heads)
        else:
            _attention(c, attention)
        attention.norms("q_norm", size)
        attention.norms("k_norm", size, centre=size**-0.5)  # Nothing else scales its scores.
        layer["mlp"].mlp(hidden, c.intermediate_size)
        layer.tensor("layer_scalar", 1, centre=1)
        if c.enable_moe_block:
            layer.norms("pre_feedforward_layernorm_2", hidden)
            layer.norms("post_feedforward_layernorm_1", hidden)
            # At full strength, the tokens that rounding sends to other experts would spoil all.
            layer.norms("post_feedforward_layernorm_2", hidden, centre=0.5)
            layer.matrix("router.proj", c.num_experts, hidden)
            layer.tensor("router.scale", hidden, spread=2, centre=hidden**0.5)
            layer.tensor("router.per_expert_scale", c.num_experts, centre=1)
            layer.fused_experts(c.num_experts, hidden, c.moe_intermediate_size)


def nemotron_h(c, model):
    hidden, latent = c.hidden_size, getattr(c, "moe_latent_size", None)

    def mamba(mixer):
        heads, inner = c.mamba_num_heads, c.mamba_num_heads * c.mamba_head_dim
        mixed = inner + 2 * c.n_groups * c.ssm_state_size
        mixer.linear("in_proj", inner + mixed + heads, hidden)
        mixer.matrix("conv1d", mixed, 1, c.conv_kernel, bias=True)
        for name, centre in {"A_log": 0, "D": 1, "dt_bias": -2}.items():
            mixer.tensor(name, heads, spread=0.5, centre=centre, dtype="F32")
        mixer.norms("norm", inner)
        mixer.linear("out_proj", hidden, inner)

    def moe(mixer):
        names = "up_proj down_proj"
        _biased_router(mixer, c.n_routed_experts, hidden, dtype="F32")
        mixer.experts(c.n_routed_experts, latent or hidden, c.moe_intermediate_size, names)
        mixer["shared_experts"].mlp(hidden, c.moe_shared_expert_intermediate_size, names)
        if latent:
            mixer.mlp(hidden, latent, "fc1_latent_proj fc2_latent_proj")

    def blocks(module, kinds):
        for number, kind in enumerate(kinds):
            layer = module["layers"][number]
            layer.norms("norm", hidden)
            if kind in ("*", "attention"):
                _attention(c, layer["mixer"])
            else:
                {"M": mamba, "mamba": mamba, "E": moe, "moe": moe}[kind](layer["mixer"])

    model.tensor("embeddings.weight", c.vocab_size, hidden, spread=1)
    model.norms("norm_f", hidden)
    blocks(model, getattr(c, "hybrid_override_pattern", None) or c.layers_block_type)
    if getattr(c, "num_nextn_predict_layers", 0):
        blocks(c.root["mtp"], "*E")
        _prediction_inputs(c, c.root["mtp.layers.0"])
        c.root.norms("mtp.layers.1.final_layernorm", hidden)


def step3p5(c, model):
    """And Step-3.7, whose config has other names for the same sizes."""
    hidden, width, given = c.hidden_size, c.moe_intermediate_size, vars(c)
    experts = given.get("moe_num_experts") or c.num_experts
    sparse = given.get("moe_layers_enum", "").split(",")
    for number, layer in _layers(c, model, c.num_nextn_predict_layers, centre=0):
        attention = layer["self_attn"]
        is_full = c.layer_types[number : number + 1] == ["full_attention"]
        own = given if is_full else given.get("attention_other_setting", given)
        heads = own["num_attention_heads"]
        groups = own.get("num_attention_groups") or c.num_key_value_heads
        _attention(c, attention, num_attention_heads=heads, num_key_value_heads=groups)
        attention.norms("q_norm k_norm", c.head_dim, centre=0)
        attention.matrix("g_proj", heads, hidden)
        first = given.get("first_k_dense_replace", c.num_hidden_layers)
        if str(number) in sparse or first <= number < c.num_hidden_layers:
            _biased_router(layer["moe"], experts, hidden, "router_bias")
            layer.stack("moe.gate_proj.weight", experts, width, hidden)
            layer.stack("moe.up_proj.weight", experts, width, hidden)
            layer.stack("moe.down_proj.weight", experts, hidden, width)
            layer["share_expert"].mlp(hidden, c.share_expert_dim)
        else:
            layer["mlp"].mlp(hidden, c.intermediate_size)
        if number >= c.num_hidden_layers:
            _prediction_inputs(c, layer)
            layer.norms("transformer.shared_head.norm", hidden, centre=0)
            layer.matrix("transformer.shared_head.output", c.vocab_size, hidden)
