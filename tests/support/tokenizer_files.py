"""Trains small tokenizers of each kind. Each builder writes its files into a folder."""

import base64
import io
import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEXTS = {
    "prose": "The river's course isn't fixed: they've seen it move, and WE'LL see it again.",
    "code": "def getHTTPValue(x_1):\n\tif x_1 >= 0x1F:  # see a/b\n\t\treturn {'k': [x_1]};\n//\n",
    "digits": "In 1999, 1234567 + 89 = 1234656;  3.14159   2024-01-02 x86 \u0663\u0664 \u00b2",
    "spaces": "a  b   c    d \n\n\n e\t\tf \r\n\r\n   \n  12  ",
    "scripts": "Привет, мир! Καλημέρα. 你好世界 こんにちはカタカナ 안녕하세요 مرحبا café 🦙🚀",
    "edges": "it's aB it's aB;\n/ x86 a世b a世b (a (a ;\n/ it's aB a世b (a 12 ;\n/ .a .a 12",
    "marks": "नमस्ते दुनिया สวัสดีครับ",
}
CHAT_TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"

# As the models' own files spell them.
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}HAN]*[\p{Ll}\p{Lm}\p{Lo}\p{M}HAN]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}HAN]+[\p{Ll}\p{Lm}\p{Lo}\p{M}HAN]*END|"
)
_END = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _END + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
_KIMI = [
    r"[\p{Han}]+",
    *(
        word.replace("HAN", r"&&[^\p{Han}]").replace("END", _END + "?")
        for word in _CASED.split("|")[:2]
    ),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    *_TAIL.split("|")[1:],
]
SPLITS = {
    "gpt-2": [],
    "smollm": [],
    "llama-bpe": [_LLAMA3],
    "dbrx": [_LLAMA3],
    "chatglm-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "qwen35": [
        _END + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _TAIL
    ],
    "gpt-4o": [
        _CASED.replace("HAN", "").replace("END", _END + "?")
        + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + _TAIL
    ],
    "tekken": [
        _CASED.replace("HAN", "").replace("END", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
    ],
    "kimi-k2": ["|".join(_KIMI)],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",  # noqa: RUF001
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
# Build 9222 lacks these, or follows them otherwise.
NEWER_SPLITS = {
    "glm4": [_LLAMA3],
    "minicpm5": [r"\p{N}{1,3}", _LLAMA3.replace("{1,3}", "+")],
    "ufakzeka": [SPLITS["qwen2"][0].removeprefix(_END + "|")],
    "k2-horizon": [_LLAMA3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\u200C|\u200D)+")],
    "tekken-num3": [
        SPLITS["tekken"][0].replace(
            r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|"
        )
    ],
    "spark2_5": [
        *SPLITS["deepseek-v3"][:2],
        SPLITS["deepseek-v3"][2].replace("[\r\n]*|\\s*[\r\n]+", "|[\r\n]"),
        r"\p{N}",
    ],
}
_WHOLE_WORDS = ("llama-bpe", "tekken", "glm4", "minicpm5", "tekken-num3")


def _write_config(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _begin_with(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def _train(pre_tokenizer, size, texts=None, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator(texts or TEXTS.values(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def write_byte_bpe(folder, kind="llama-bpe", vocab_size=512):
    """tokenizer.json that cuts words as llama.cpp's `kind` does. BOS is 0 and EOS is 1."""
    specials = ["<|begin|>", "<|stop|>", *["[gMASK]"] * ("glm" in kind)]
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in (SPLITS | NEWER_SPLITS)[kind]]
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=not steps))
    if kind == "smollm":
        steps.insert(0, pre.Digits(individual_digits=True))
    # Merges are learnt across words, so that cutting in a wrong place changes the tokens.
    vocab, merges = _train(
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
        vocab_size - 1,
        special_tokens=specials,
        initial_alphabet=pre.ByteLevel.alphabet(),
        max_token_length=4,
    )
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=kind in _WHOLE_WORDS))
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens(["<think>"])
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if kind in ("llama-bpe", "tekken"):
        _begin_with(tokenizer, specials[0])
    _write_config(
        folder,
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token=specials[0],
        eos_token=specials[1],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_tiktoken(folder, vocab_size=512):
    """Kimi's files. Returns the ranks and the pattern, since nothing here can load them."""
    vocab, _ = _train(
        pre.Sequence(
            [
                pre.Split(Regex(SPLITS["kimi-k2"][0]), "isolated"),
                pre.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        ),
        vocab_size - 2,
        initial_alphabet=pre.ByteLevel.alphabet(),
    )
    alphabet = sorted(pre.ByteLevel.alphabet())
    own = [ord(letter) for letter in alphabet if ord(letter) < 256]
    byte_of = dict(zip(alphabet, own + sorted({*range(256)} - {*own}), strict=True))
    ranks = {bytes(map(byte_of.get, text)): rank for text, rank in vocab.items()}
    added = {
        len(ranks) + index: {"content": text, "special": True}
        for index, text in enumerate(["[BOS]", "[EOS]"])
    }
    _write_config(folder, bos_token="[BOS]", eos_token="[EOS]", added_tokens_decoder=added)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    choices = "".join(f'    r"""{choice}""",\n' for choice in _KIMI)
    (folder / "tokenization_kimi.py").write_text(f'pat_str = "|".join([\n{choices}])\n')
    return ranks, SPLITS["kimi-k2"][0]


def write_sentencepiece(folder, vocab_size=512, files=("tokenizer.model",), **options):
    """Llama 2's kind, as tokenizer.model, tokenizer.json or both. UNK is 0, BOS 1 and EOS 2."""
    import sentencepiece

    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
        "hard_vocab_limit": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(list(TEXTS.values())[:4]),  # Other scripts are left to the bytes.
        model_writer=model,
        vocab_size=vocab_size,
        num_threads=1,
        minloglevel=2,
        **settings | options,
    )
    _write_config(
        folder,
        tokenizer_class="LlamaTokenizer",
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
    )
    if "tokenizer.model" in files:
        (folder / "tokenizer.model").write_bytes(model.getvalue())
    if "tokenizer.json" in files:
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        vocab = {pieces.id_to_piece(index): index for index in range(len(pieces))}
        halves = ((text[:cut], text[cut:]) for text in vocab for cut in range(1, len(text)))
        merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
        tokenizer = _over_characters(vocab, merges, ["<unk>", "<s>", "</s>"], "<s>")
        prefix = [normalizers.Prepend(SPACE)] * options.get("add_dummy_prefix", True)
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_gemma4(folder, vocab_size=512):
    """Gemma 4's tokenizer.json. PAD is 0, EOS 1, BOS 2 and UNK 3."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    specials += ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    vocab, merges = _train(
        pre.Split(Regex(r"\n+"), "isolated"),
        vocab_size,
        [text.replace(" ", SPACE) for text in list(TEXTS.values())[:4]],
        special_tokens=specials + BYTES,
        max_token_length=6,
    )
    tokenizer = _over_characters(vocab, merges, specials, "<bos>")
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    names = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk", "mask")}
    _write_config(folder, tokenizer_class="GemmaTokenizer", **names)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _over_characters(vocab, merges, specials, bos):
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(specials)
    _begin_with(tokenizer, bos)
    return tokenizer
