"""`inspect` against the model's own hidden states and against collection, and its command."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close

import hookline as hl
from hookline.analysis.prompts import read_prompt, token_id
from hookline.errors import HooklineWarning, InputError
from tests import chats, made_coders, tiny
from tests.made_coders import K, latents_of

PROMPT = "a café"


def test_the_code_is_that_of_the_models_own_hidden_states(made):
    seen = hl.inspect(made.model, made.sae, PROMPT)
    with torch.no_grad():
        output = made.model.module(seen.ids[None], output_hidden_states=True)
    expected = latents_of(made.sae, output.hidden_states[1][0])
    expected[0] = 0
    assert seen.tokens == ["a", " ", "c", "a", "f", "", "é"]
    assert_close(seen.code.to_dense(), expected)
    assert seen.at(0) == []
    assert hl.inspect(made.model, made.sae, seen.ids[None]).top() == seen.top()
    assert [one.latent for one in seen.at(-1, 2)] == expected[-1].topk(2).indices.tolist()
    peaks = expected.max(0)
    strongest = [(j, peaks.indices[j].item()) for j in peaks.values.topk(6).indices.tolist()]
    assert [(one.latent, one.position) for one in seen.top(6)] == strongest
    assert seen.predictions[0][1] == pytest.approx(
        output.logits[0, -1].softmax(0).max().item(), rel=1e-4
    )


def test_several_coders_and_a_set_each_have_their_codes(made):
    sites = [made.site, "transformer.h.1"]
    cross = made_coders.crosscoder([tiny.WIDTH] * 2, [{"site": site} for site in sites])
    seen = hl.inspect(made.model, [made.sae, made.coders, cross], PROMPT)
    with hl.capture(made.model.module, sites + made.coders.sites) as rows, torch.no_grad():
        made.model.module(seen.ids[None])
    _, layers, crossed = seen.code
    for layer, code in zip(made.coders, layers, strict=True):
        assert_close(code.to_dense()[1:], latents_of(layer, rows[layer.reads[0]][0, 1:]))
    assert_close(hl.inspect(made.model, made.coders[1], PROMPT).code.values, layers[1].values)
    both = torch.cat([rows[site][0, 1:] for site in sites], 1)
    assert_close(crossed.to_dense()[1:], latents_of(cross, both))
    found = seen.at(2, 1)
    assert [one.coder for one in found] == [0, 1, 1, 2]
    assert found[2].latent == (1, layers[1].to_dense()[2].argmax().item())


@pytest.mark.filterwarnings("ignore:The prompt has 2 special")
@pytest.mark.parametrize("prompt", ["a<end>b<|endoftext|>c", chats.chat("hi", "yes", "so")])
def test_the_positions_are_those_that_collection_keeps(prompt, tmp_path):
    model = hl.load_model(chats.model(), tokenizer=chats.tokenizer())
    options = {} if isinstance(prompt, str) else {"add_generation_prompt": True}
    store = hl.open_store(hl.collect_from(model, [prompt], out=tmp_path / "store", **options))
    read = read_prompt(model, prompt)
    assert read.kept.nonzero()[:, 0].tolist() == store["position"][:].tolist()
    assert read.ids[read.kept].tolist() == store["token"][:].tolist()


def test_an_assistants_last_turn_is_left_open():
    model = hl.load_model(chats.model(), tokenizer=chats.tokenizer())
    assert read_prompt(model, chats.chat("hi", "It is")).text.endswith("<turn>assistant\nIt is")


def test_a_target_gets_no_space_that_the_tokenizer_puts_before_a_text(made):
    tokenizer = type(made.model.tokenizer).from_pretrained(made.model.name, add_prefix_space=True)
    assert len(tokenizer.encode("a")) == 2
    model = hl.load_model(made.model, tokenizer=tokenizer)
    assert token_id(model, "a") == tokenizer.convert_tokens_to_ids("a")


def test_an_encoder_is_inspected_but_has_no_logit_to_attribute(made, tmp_path):
    model, sae = hl.load_model(tiny.bert(tmp_path)), copy.deepcopy(made.sae)
    sae.provenance = type(sae.provenance)(site="encoder.layer.0")
    seen = hl.inspect(model, sae, "cat runs")
    assert seen.kept.tolist() == [False, True, True, False]
    assert (len(seen.at(1)), seen.predictions) == (K, [])
    assert "Promotes" not in str(seen)
    with pytest.raises(InputError, match="needs a causal language model"):
        hl.inspect(model, sae, "cat runs", target="dog")


def test_a_latent_has_its_label_its_tokens_and_its_examples(made):
    sae = copy.deepcopy(made.sae)
    seen = hl.inspect(made.model, sae, PROMPT, store=made.store)
    latent = seen.top(1)[0].latent
    sae.labels[latent] = "pets\x1b[2J"
    about = seen.about(latent)
    assert about.label == seen.top(1)[0].label == "pets\x1b[2J"
    module, direction = made.model.module, sae.directions[latent]
    logits = module.lm_head((direction - direction.mean()) * module.transformer.ln_f.weight)
    logits = (logits - logits.mean()).detach()
    assert [x for _, x in about.promotes] == pytest.approx(logits.topk(8).values.tolist(), rel=1e-3)
    assert about.suppresses[0][1] == pytest.approx(logits.min().item(), rel=1e-3)
    stored = latents_of(sae, made.store[made.site][:].float())[:, latent]
    assert about.examples[0].activation == pytest.approx(stored.max().item(), rel=1e-4)
    assert "pets\\x1b[2J" in str(seen)
    assert f"«{about.examples[0].token}»" in str(seen)


def test_bad_input_is_named(made, tmp_path):
    seen = hl.inspect(made.model, made.sae, PROMPT)
    (tmp_path / "mine.html").write_text("mine")
    wrong = {
        "takes one prompt": lambda: hl.inspect(made.model, made.sae, ["a b", "c d"]),
        "list of coders is empty": lambda: hl.inspect(made.model, [], PROMPT),
        "has its own sites": lambda: hl.inspect(made.model, [made.sae] * 2, PROMPT, site="x"),
        "lists 1 for 2": lambda: hl.inspect(made.model, [made.sae] * 2, PROMPT, store=[None]),
        "no position 7": lambda: seen.at(7),
        "no latent 24": lambda: seen.about(24),
        "End it with .html": lambda: seen.save(tmp_path / "page.json"),
        "left as it is": lambda: seen.save(tmp_path / "mine.html"),
    }
    for message, call in wrong.items():
        with pytest.raises(InputError, match=message):
            call()
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_the_command_prints_and_writes_what_the_calls_give(made, cli, tmp_path):
    command = "inspect", made.folder / "sae", "--prompt", "a cat"
    why = hl.attribute(made.model, made.sae, "a cat", "s", "x")
    scored = *command, "--target", "s", "--versus", "x"
    printed = cli(*scored, "--store", made.store.path, "--out", tmp_path / "page.html")
    assert printed.code == 0, printed.err
    assert str(why) in printed.out
    assert "(left out)" in printed.out
    assert "Top example" in printed.out
    assert b"Largest effects" in (tmp_path / "page.html").read_bytes()

    content = json.loads(cli(*scored, "--json").out)
    assert len(content["latents"]) == 4 * K
    assert content["attribution"]["effects"][0] == why.top(1)[0]._asdict()

    refused = cli(*command, "--target", "sat")
    assert (refused.code, refused.out) == (1, "")
    assert "is 3 tokens: 's' (82), 'a' (64), 't' (83)" in refused.err
    other = tiny.gpt2(tmp_path / "other", layers=2, seed=1)
    assert "--other-model" in cli(*command, "--model", other).err
    assert cli(*command, "--model", other, "--other-model").code == 0


def test_a_rendered_conversation_warns_that_its_markers_are_left_out(made, monkeypatch):
    text = f"a{tiny.END_OF_TEXT}b"
    assert read_prompt(made.model, text).kept.tolist() == [False, False, True]
    monkeypatch.setattr(made.model.tokenizer, "chat_template", "{{ messages[0].content }}")
    with pytest.warns(HooklineWarning, match="give its messages instead"):
        read_prompt(made.model, text)
    assert read_prompt(made.model, [{"role": "user", "content": text}]).kept[1]


def test_the_page_does_not_name_the_models_folder(made, tmp_path):
    page = hl.inspect(made.model, made.sae, PROMPT).save(tmp_path / "prompt.html")
    assert str(made.folder) not in page.read_text("utf-8")
