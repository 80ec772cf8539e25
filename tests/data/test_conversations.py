import json
from itertools import groupby, repeat

import pytest
import torch

import hookline as hl
from hookline.data.conversations import Conversations
from hookline.errors import HooklineWarning, InputError
from tests import chats, tiny
from tests.chats import chat

SITE = "transformer.h.0"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAST_CLOSED_OTHERWISE = chats.PLAIN.replace(
    "'<end>'", "(eos_token if loop.last and m.role == 'assistant' else '<end>')"
)
ALWAYS_PROMPTING = chats.PLAIN.replace("add_generation_prompt", "true")
READING_PARTS = chats.PLAIN.replace("m.content", "m.content[0].text")


@pytest.fixture(scope="module")
def model():
    return hl.load_model(chats.model(), tokenizer=chats.tokenizer())


def collect(model, data, folder, **options):
    return hl.open_store(hl.collect_from(model, data, out=folder, dtype="fp32", **options))


def spoken(tokenizer, messages, reply=False):
    """Each run of one role's tokens, as (role, text)."""
    conversations = Conversations(tokenizer, "a model", reply=reply)
    ids, roles = conversations.tokenise(messages)
    if "content[0]" in tokenizer.chat_template:
        messages = [one | {"content": [{"text": one["content"]}]} for one in messages]
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=reply, return_dict=True
    )
    assert ids.tolist() == expected["input_ids"]
    return [
        (conversations.roles[role], tokenizer.decode([id for id, _ in run]))
        for role, run in groupby(zip(ids, roles, strict=True), key=lambda pair: pair[1])
    ]


def test_speakers_are_found_though_their_words_are_also_in_headers_and_other_turns():
    assert spoken(chats.tokenizer(), chat("user", " assistant\n", "user", "", "日本"), True) == [
        ("template", "<s><turn>user\n"),
        ("user", "user<end>"),
        ("template", "<turn>assistant\n"),
        ("assistant", "assistant<end>"),
        ("template", "<turn>user\n"),
        ("user", "user<end>"),
        ("template", "<turn>assistant\n"),
        ("assistant", "<end>"),
        ("template", "<turn>user\n"),
        ("user", "日本<end>"),
        ("template", "<turn>assistant\n"),
    ]


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (chats.PLAIN, ["<t>a</t>b<end>", "<t>c</t>d<end>"]),
        (chats.TAGGED, ["<t>a</t>b", "<t>c</t>d"]),
        (chats.REWRITING, ["b<end>", "<t>c</t>d<end>"]),
        (LAST_CLOSED_OTHERWISE, ["<t>a</t>b<end>", "<t>c</t>d<|endoftext|>"]),
        (ALWAYS_PROMPTING, ["<t>a</t>b<end>", "<t>c</t>d<end>"]),
        (READING_PARTS, ["<t>a</t>b<end>", "<t>c</t>d<end>"]),
    ],
    ids=["plain", "tagged", "rewriting", "closing", "prompting", "parts"],
)
def test_the_assistants_tokens_under_each_kind_of_template(template, replies):
    runs = spoken(chats.tokenizer(template), chat("b", "<t>a</t>b", "d", "<t>c</t>d"))
    assert [text for role, text in runs if role == "assistant"] == replies
    assert [text for role, text in runs if role == "user"] == ["b<end>", "d<end>"]


def test_a_tool_call_is_the_assistants_and_a_folded_system_prompt_is_the_systems():
    template = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
        "{% if loop.first %}{{ messages[0].content }}: {% endif %}"
        "{{ 'call ' + m.tool_calls[0].name if m.tool_calls else m.content }};{% endfor %}"
    )
    messages = [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "time?"},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "noon"},
    ]
    assert [run for run in spoken(chats.tokenizer(template), messages) if run[0] != "template"] == [
        ("system", "be brief"),
        ("user", "time?;"),
        ("assistant", "call clock;"),
        ("tool", "noon;"),
    ]


def test_the_model_reads_everything_and_only_the_chosen_roles_give_rows(model, tmp_path):
    data = chats.chats(6)
    everyone = collect(model, data, tmp_path / "all")
    replies = collect(model, data, tmp_path / "replies", roles="assistant")
    names, tokenizer = everyone.names("role"), model.tokenizer
    assert {names[role] for role in replies["role"][:]} == {"assistant"}
    assert torch.equal(
        replies[SITE][:], everyone[SITE][:][everyone["role"][:] == replies["role"][0]]
    )
    assert hl.describe(replies.path)["left_out"]["role"] == len(everyone) - len(replies)
    for number, messages in enumerate(data):
        ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        assert ids.count(tokenizer.bos_token_id) == 1
        # Only the BOS is left out, so the turn markers have rows.
        assert everyone["token"][:][everyone["document"][:] == number].tolist() == ids[1:]
        own = replies["document"][:] == number
        said = "".join(f"{one['content']}<end>" for one in messages[1::2])
        assert tokenizer.decode(replies["token"][:][own]) == said
        with hl.capture(model, [SITE]) as cache, torch.no_grad():
            model.module(torch.tensor([ids]))
        torch.testing.assert_close(
            replies[SITE][:][own], cache[SITE][0, replies["position"][:][own]]
        )


def test_the_last_row_after_a_generation_prompt_is_where_the_reply_starts(model, tmp_path):
    data = [chat("hi"), chat("a longer question", "an answer", "another")]
    options = {"pool": "last", "add_generation_prompt": True, "sites": "lm_head"}
    store = collect(model, data, tmp_path / "store", **options)
    for row, number in zip(store["lm_head"][:], store["document"][:], strict=True):
        prompt = model.tokenizer.apply_chat_template(
            data[number], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        torch.testing.assert_close(row, model.module(prompt["input_ids"]).logits[0, -1])
    with pytest.warns(HooklineWarning, match="end with the assistant's turn: 1"):
        collect(model, [chat("a", "b")], tmp_path / "answered", **options)


def test_turns_past_the_context_are_not_sought():
    tokenizer, messages = chats.tokenizer(), chat("one", "", "three", "four")
    conversations = Conversations(tokenizer, "a model", reply=False)
    ids, roles = conversations.tokenise(messages)
    for room in range(1, len(ids) + 2):
        assert conversations.tokenise(messages, room)[1].tolist() == roles[:room].tolist()
    conversations.tokenise([*messages, {"role": "judge", "content": "five"}], 12)
    assert "judge" not in conversations.roles


def test_a_long_conversation_is_cut_and_counted(model, tmp_path):
    data = [chat("x" * 40, "y" * 40), chat("a")]
    whole = len(model.tokenizer.apply_chat_template(data[0], return_dict=True)["input_ids"])
    with pytest.warns(HooklineWarning, match=f"tokens: 1. Their last {whole - 32} tokens"):
        store = collect(model, data, tmp_path / "cut", context=32)
    assert hl.describe(store.path)["left_out"]["past_context"] == whole - 32
    assert store["sequence"][:].unique().tolist() == [0, 1]
    assert len(collect(model, data, tmp_path / "few", roles=["assistant"], tokens=7)) == 7


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([chat("a", "b")], {"roles": ["asistant"]}, "Choose from: 'template', 'user', 'assistant'"),
        ([chat("a", "b")], {"roles": []}, "Name some speakers"),
        (repeat("words without end"), {"roles": ["user"], "tokens": 9}, "has no speakers"),
        (["plain words."], {"pack": True, "add_generation_prompt": True}, "cannot be packed"),
        ([{"text": "plain words"}], {"add_generation_prompt": True}, "is not a conversation"),
        ([chat("a", "b")], {"pack": True}, "Leave out --pack"),
        ([chat("x" * 40)], {"pool": "last", "context": 32}, "its end would be lost"),
        (
            [chat("a")],
            {"pool": "last", "add_generation_prompt": True, "roles": ["user"]},
            "belongs to no speaker",
        ),
    ],
)
def test_what_would_give_wrong_rows_is_refused(model, tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        collect(model, data, tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_a_template_that_is_missing_refuses_or_drops_a_message_is_named(model, tmp_path):
    def attempt(template):
        data = [chat("a", "b")]
        return collect(model.module, data, tmp_path, tokenizer=chats.tokenizer(template))

    with pytest.raises(InputError, match="has no chat template"):
        attempt(None)
    with pytest.raises(InputError, match="refuses this conversation: no users"):
        attempt("{{ raise_exception('no users') }}")
    with pytest.warns(HooklineWarning, match="leaves out 1 of the messages"):
        attempt("<s>{{ messages[0].content }}")


def test_the_loss_counts_only_predictions_at_the_chosen_roles(model, tmp_path):
    data = chats.chats(4)
    store = collect(model, data, tmp_path, roles=["assistant"])
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(tiny.WIDTH, 64))
    result, losses = hl.evaluate(sae, store, model=model), []
    for number, messages in enumerate(data):
        ids = model.tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        predicted = model.module(torch.tensor([ids])).logits[0].log_softmax(-1)
        places = store["position"][:][store["document"][:] == number].tolist()
        losses += [-predicted[at, ids[at + 1]].item() for at in places if at + 1 < len(ids)]
    assert result.loss_tokens == len(losses)
    assert result.loss_clean == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_a_text_that_a_template_rendered_gets_no_second_start_token(model, tmp_path):
    rendered = model.tokenizer.apply_chat_template(chat("hi"), tokenize=False)
    [ids] = collect(model, [{"text": rendered}], tmp_path).sequences([0])
    assert model.tokenizer.decode(ids) == rendered
    options = {"max_new_tokens": 5}
    assert model.generate(rendered, **options) == model.generate(rendered[3:], **options)


@pytest.mark.parametrize("prompt", [["a", "b"], [chat("a"), chat("b")], chat("a")[0], [], None])
def test_a_prompt_is_one_text_or_one_conversation(model, prompt):
    with pytest.raises(InputError, match="one text, or one conversation"):
        model.generate(prompt)


@pytest.mark.hub
def test_a_real_chat_model_from_the_command_line(cli, tmp_path):
    asked = ["Name a colour.", "Name a city.", "Name a fruit.", "Name a river."]
    said = ["Blue is one.", "Paris is one.", "A pear is one.", "The Nile is one."]
    records = [
        {"conversations": [{"from": "human", "value": one}, {"from": "gpt", "value": other}]}
        for one, other in zip(asked, said, strict=True)
    ]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    site, out = "model.layers.1", tmp_path / "store"
    arguments = ["--model", SMOL, "--data", data, "--site", site, "--roles", "assistant"]
    assert cli("collect", *arguments, "--out", out).code == 0
    store, model = hl.open_store(out), hl.load_model(SMOL)
    tokens = store["token"][:][store["document"][:] == 1]
    assert model.tokenizer.decode(tokens) == "Paris is one.<|im_end|>\n"

    hl.SparseAutoencoder(hl.SparseAutoencoderConfig(576, 8)).save(tmp_path / "sae")
    arguments = ["--model", SMOL, "--site", site, "--temperature", 0, "--tokens", 6, "--json"]
    done = cli(
        "steer", tmp_path / "sae", *arguments, "--chat", "--prompt", asked[1], "--add", "0=99"
    )
    prompt = model.tokenizer.apply_chat_template(
        chat(asked[1]), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    written = model.module.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    texts = json.loads(done.out)
    assert texts["plain"] == model.tokenizer.decode(written, skip_special_tokens=True)
    assert texts["steered"] != texts["plain"]
