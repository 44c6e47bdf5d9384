"""Training on packed conversations equals a plain loop over single ones, and gives a model that chats."""

import io
import itertools
import json
import math
import re
import shutil

import pytest
import torch
from pytest import approx
from support import chats, reference
from support.cases import slow
from support.runs import checkpoint, curve, settings, start, words
from support.templates import assistant, call, tokenizer_with, user
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

import tinyds
from tinyds.config.resolve import load_config
from tinyds.data.order import SampleOrder
from tinyds.planning import recipe

BLOCK = 128
ANSWERS = {"the cat": "found a red ball.", "a dog": "lost two boats.", "my aunt": "painted the moon."}


@pytest.fixture(scope="module")
def chat_data(stock_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    source = chats.write_chats(folder / "chats.jsonl", chats.conversations(70, 0))
    return tinyds.prep(source, out=folder / "chat", chat=True, tokenizer=stock_model, block_size=BLOCK, validation=0.15)


def grown(stock_model):
    """The stock model with rows for ChatML's two tokens."""
    model = AutoModelForCausalLM.from_pretrained(stock_model)
    mean = model.get_input_embeddings().weight.mean(0)
    model.resize_token_embeddings(303, mean_resizing=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[301:] = mean
    return model


def plain_loop(model, sources, weights=(1,), steps=4, batch=12):
    """`sources` holds each source's blocks. The settings are those of TINY_TRAINING."""
    matrices, vectors = ([p for p in model.parameters() if (p.ndim >= 2) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1)
    order = SampleOrder([len(blocks) for blocks in sources], weights, seed=42)
    figures = {"train/loss": [], "train/grad_norm": []}
    for step in range(1, steps + 1):
        samples = (order[number] for number in range((step - 1) * batch, step * batch))
        loss = chats.mean_loss(model.train(), [chat for source, index in samples for chat in sources[source][index]])
        loss.backward()
        figures["train/loss"].append(loss.item())
        figures["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (step / 2 if step <= 2 else (1 + math.cos(math.pi * (step - 2) / (steps - 2))) / 2)
        optimizer.step()
        optimizer.zero_grad()
    return figures


@pytest.fixture(scope="module")
def expected(stock_model, chat_data):
    model = grown(stock_model)
    figures = plain_loop(model, [chats.blocks_of(chat_data)])
    validation = chats.packed(chat_data, "validation")
    return figures, chats.mean_loss(model, validation).item(), sum(sum(is_scored) for _, is_scored in validation)


@pytest.mark.parametrize(("engine", "micro"), [("single", 12), ("fsdp", 3), ("z2", 2), *slow(("ddp", 1), ("z3", 6))])
def test_chat_tuning_follows_a_plain_loop_over_single_conversations(
    engine, micro, expected, stock_model, chat_data, tmp_path
):
    chosen = {"model": {"model.pretrained": stock_model}, "max_steps": 4, "per_device_train_batch_size": micro}
    start(chat_data, tmp_path, engine, save_steps=0, gradient_checkpointing=engine == "fsdp", **chosen).succeed()
    figures, validation_loss, scored = expected
    for tag, values in figures.items():
        assert curve(tmp_path, tag) == approx(values, abs=1e-4), tag
    for results in (json.loads((tmp_path / "eval_results.json").read_text()), tinyds.evaluate(tmp_path)):
        assert (results["loss"], results["tokens"]) == (approx(validation_loss, abs=1e-4), scored)


def test_a_chat_run_resumes_on_any_engine_and_split_without_its_base(expected, stock_model, chat_data, tmp_path):
    base = shutil.copytree(stock_model, tmp_path / "base")
    chosen = {"model": {"model.pretrained": base}, "max_steps": 4}
    start(chat_data, tmp_path / "run", "z1", stop_at_step=2, sequence_parallel_size=2, **chosen).succeed()
    shutil.rmtree(base)
    start(chat_data, tmp_path / "run", **chosen).succeed()
    assert curve(tmp_path / "run") == approx(expected[0]["train/loss"], abs=1e-4)
    assert reference.tokenizer_of(tmp_path / "run/final").chat_template


@pytest.mark.parametrize("mask_documents", [False, *slow(True)])
def test_chats_mix_with_text_that_was_packed_before_the_tokenizer_grew(
    mask_documents, stock_model, chat_data, data, other_data, tmp_path
):
    tokens, eos = reference.tokens_of(data).tolist(), chats.manifest_of(data)["eos_id"]
    text = []
    for first in range(0, len(tokens) - BLOCK, BLOCK):
        window = tokens[first : first + BLOCK + 1]
        cuts = sorted({0, BLOCK, *(at + 1 for at in range(BLOCK) if window[at] == eos and mask_documents)})
        pieces = [window[begin : end + 1] for begin, end in itertools.pairwise(cuts)]
        text.append([(piece, [True] * len(piece)) for piece in pieces])
    figures = plain_loop(grown(stock_model), [text, chats.blocks_of(chat_data)], weights=(1, 2))

    chosen = {"data.mask_documents": mask_documents, "data.eval_path": other_data, "max_steps": 4}
    mixture = {str(data): 1, str(chat_data): 2}
    start(mixture, tmp_path, "ddp", model={"model.pretrained": stock_model}, **chosen).succeed()
    assert curve(tmp_path) == approx(figures["train/loss"], abs=1e-4)
    assert curve(tmp_path, "eval/loss/chat") and curve(tmp_path, "eval/loss/shouting")


def test_an_eos_that_ends_each_turn_does_not_hide_the_earlier_turns(stock_model, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    source = chats.write_chats(tmp_path / "chats.jsonl", chats.conversations(60, 0))
    flags = {"chat_template": template, "tokenizer": stock_model, "block_size": BLOCK // 2, "validation": 0}
    data = tinyds.prep(source, out=tmp_path / "data", chat=True, allow="much-skipped", **flags)
    chosen = {"data.mask_documents": True, "data.seq_len": BLOCK, "max_steps": 4}  # two blocks in each sequence
    tinyds.train(settings(data, tmp_path / "run", {"model.pretrained": stock_model}, **chosen))
    blocks = chats.blocks_of(data)
    pairs = [[chat for block in blocks[first : first + 2] for chat in block] for first in range(0, len(blocks), 2)]
    figures = plain_loop(AutoModelForCausalLM.from_pretrained(stock_model), [pairs])
    assert curve(tmp_path / "run") == approx(figures["train/loss"], abs=1e-4)
    assert reference.tokenizer_of(tmp_path / "run/final").chat_template == template


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"data.seq_len": 96}, "Pack them again with --block-size 96"),
        ({"model.max_position_embeddings": 64}, "the model's context is 64. Pack them again with --block-size 64"),
    ],
)
def test_what_would_cut_conversations_is_refused(changes, phrase, chat_data, tmp_path, cli):
    status, _, errors = cli("plan", *words(settings(chat_data, tmp_path / "run", **changes)))
    assert status == 2 and phrase in errors


def test_a_branch_cannot_take_on_data_that_added_tokens(chat_data, data, undisturbed, tmp_path, cli):
    branch = [f"training.resume_from_checkpoint={checkpoint(undisturbed, 4)}", f"training.output_dir={tmp_path}"]
    status, _, errors = cli(
        "train", "--config", undisturbed / "config.yaml", *branch, f"data.path={chat_data}", "data.seq_len=128"
    )
    assert status == 2 and "model.vocab_size was 301, and is now 303" in errors and "model.pretrained=" in errors


def epochs_in(plan):
    return float(re.search(r"([\d.]+) epochs", plan)[1])


@pytest.mark.parametrize(("changes", "rate"), [([], "0.004"), (["lora.rank=2"], "0.01")])
def test_loras_rate_under_the_chat_preset_has_a_limit(changes, rate, stock_model, chat_data, cli):
    out = cli("plan", "--config", "chat", f"data.path={chat_data}", f"model.pretrained={stock_model}", *changes)[1]
    assert f"learning rate {rate}," in out


def test_the_chat_preset_scales_to_the_model_and_the_data(chat_data, cli):
    out = cli("plan", "--config", "chat", f"data.path={chat_data}", "model.hidden_size=512")[1]
    assert "learning rate 0.00025" in out and "4 sequences of 128 tokens" in out
    assert epochs_in(out) == approx(3, abs=0.2)
    _, out, warnings = cli("plan", "--config", "chat", f"data.path={chat_data}", "model.hidden_size=128")
    assert "learning rate 0.004" in out and epochs_in(out) == approx(6, abs=0.2) and "memorize" not in warnings
    configs = (recipe.with_chat_batch(load_config(["chat"]), blocks) for blocks in (3, 799, 800, 10**6))
    assert [config.settings.training.global_batch_size for config in configs] == [3, 4, 8, 128]


@pytest.fixture(scope="module")
def tuned(data, tmp_path_factory):
    """A `fast` model with a short context, tuned by the manual's commands until it knows three answers."""
    folder = tmp_path_factory.mktemp("tuned")
    shape = {"model.depth": 1, "model.max_position_embeddings": 64, "data.seq_len": 32}
    common = {"training.precision": "fp32", "training.sample_tokens": 8}
    base = {"data.path": data, "training.output_dir": folder / "base", "training.max_steps": 20}
    tinyds.train(shape | common | base, config="fast")
    rows = [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()] * 20
    chat_data = tinyds.prep(rows, chat=True, tokenizer=folder / "base/final", out=folder / "data", validation=0)
    chosen = {"model.pretrained": folder / "base", "data.path": chat_data, "training.output_dir": folder / "chat"}
    tinyds.train(chosen | common | {"training.max_steps": 80, "training.learning_rate": 0.02}, config="chat")
    return folder / "chat"


def test_the_export_chats_in_a_stock_pipeline_and_stops_at_the_end_of_its_turn(tuned, tmp_path):
    stock = pipeline("text-generation", str(tinyds.export(tuned, tmp_path / "export")))
    for question, answer in ANSWERS.items():
        reply = stock([{"role": "user", "content": question}], max_new_tokens=30, do_sample=False)
        assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": answer}
        assert tinyds.generate(tuned, question, chat=True, temperature=0) == answer
    assert '"role": "user"' in (tmp_path / "export/README.md").read_text()


def test_generate_answers_one_prompt_or_holds_a_conversation(tuned, cli, monkeypatch):
    flags = ["--chat", "--temperature", 0, "--max-new-tokens", 10]
    assert cli("generate", tuned, *flags, "--prompt", "a dog") == (0, "lost two boats.\n", "")

    history = [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "lost two boats."}]
    history.append({"role": "user", "content": "my aunt"})
    tokenizer, model = reference.tokenizer_of(tuned / "final"), AutoModelForCausalLM.from_pretrained(tuned / "final")
    inputs = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].size(1) :]
    second = tokenizer.decode(written, skip_special_tokens=True)
    assert tinyds.generate(tuned, history, chat=True, temperature=0, max_new_tokens=10) == second

    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n\nmy aunt\n" + "the cat\n" * 3))
    status, out, errors = cli("generate", tuned, *flags)
    assert status == 0 and out.startswith(f"lost two boats.\n{second}\n")
    assert "too long for the context, so its first 2 messages are left out" in errors


def test_a_model_with_no_template_cannot_chat(tuned, cli):
    status, _, errors = cli("generate", tuned.with_name("base"), "--chat", "--prompt", "Hi")
    assert status == 2 and "has no chat template" in errors
    for prompt in ("caf\udce9", ["Hi"], {"role": "user", "content": "Hi"}, []):
        with pytest.raises(tinyds.UserError):
            tinyds.generate(tuned, prompt, chat=True)


def saved_model(folder, tokenizer, kind="llama", edit=lambda model: None, **fields):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_key_value_heads=2, **sizes | ids | fields))
    edit(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


QUICK = {"global_batch_size": 1, "per_device_train_batch_size": 1, "eval_steps": 0, "save_steps": 0}
CALL = assistant("", tool_calls=[call({"lake": "Ness"})])
RESULT = {"role": "tool", "content": "230"}


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen3", [user("Hi."), assistant("Yo.", reasoning_content="Wave."), user("Why?"), assistant("So.")]),
        *slow(
            (
                "gptoss",
                [user("Ness?"), CALL, RESULT, assistant("Deep.", thinking="Hm."), user("Ta."), assistant("Ok.")],
            ),
            ("llama3_1", [user("Ness?"), CALL, RESULT, assistant("Deep.")]),
        ),
    ],
)
def test_a_memorized_conversation_comes_back_whole_in_transformers_and_stops(name, messages, tmp_path):
    base = saved_model(tmp_path / "base", tokenizer := tokenizer_with(name))
    size = 1024 if name == "gptoss" else 256
    data = tinyds.prep(
        [{"messages": messages}], out=tmp_path / "data", chat=True, tokenizer=base, validation=0, block_size=size
    )
    chosen = QUICK | {"model": {"model.pretrained": base}, "max_steps": 120, "logging_steps": 0}
    model = AutoModelForCausalLM.from_pretrained(tinyds.train(settings(data, tmp_path / "run", **chosen)).model)
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_tensors="pt")
        written = tokenizer.decode(model.generate(**prompt, max_new_tokens=150, do_sample=False)[0])
        assert written == tokenizer.apply_chat_template(messages[: index + 1], tokenize=False).rstrip()


@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 2}])
def test_blank_spare_rows_train_as_new_rows_do(tuning, data, tmp_path):
    tokenizer = reference.tokenizer_of(data / "tokenizer")

    @torch.no_grad()
    def add_blank_rows(model):
        model.resize_token_embeddings(303, mean_resizing=False)
        model.get_input_embeddings().weight[301:] = model.get_output_embeddings().weight[301:] = 0

    curves = []
    for name, edit in {"grown": lambda model: None, "blank": add_blank_rows}.items():
        base = saved_model(tmp_path / name, tokenizer, edit=edit, num_hidden_layers=16 if not tuning else 2)
        rows = [{"instruction": "the cat", "output": "hid"}]
        chat = tinyds.prep(rows, out=base / "data", chat=True, tokenizer=base, validation=0, block_size=32)
        tinyds.train(settings(chat, base / "run", model={"model.pretrained": base}, max_steps=3, **QUICK | tuning))
        curves.append(curve(base / "run"))
    assert len(curves[1]) == 3 and curves[1] == approx(curves[0], abs=1e-4)


def test_padding_counts_for_nothing_in_the_balance_of_experts(data, tmp_path):
    fields = {"num_local_experts": 8, "router_aux_loss_coef": 0.5, "initializer_range": 0.2}
    base = saved_model(tmp_path / "base", reference.tokenizer_of(data / "tokenizer"), "mixtral", **fields)
    histories = []
    for size in (32, 256):
        rows = [{"instruction": "the cat", "output": "hid"}]
        chat = tinyds.prep(
            rows, out=tmp_path / f"data-{size}", chat=True, tokenizer=base, validation=0, block_size=size
        )
        chosen = settings(chat, tmp_path / str(size), model={"model.pretrained": base}, max_steps=2, **QUICK)
        histories.append(tinyds.train(chosen).history)
    for tag in ("train/loss", "train/balance_loss", "train/grad_norm", "experts/max_load"):
        short, long = ([row[tag] for row in history if tag in row] for history in histories)
        assert len(short) == 2 and short == approx(long, abs=1e-4), tag
