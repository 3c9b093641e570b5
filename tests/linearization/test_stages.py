"""Each stage alone, all in order, and the text that they train on."""

import pytest
import torch
import torch.nn.functional as F
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, TrainerCallback

import fla
from fla.linearization import align, choose_layers, distill, text_rows, train_hybrid, training, written_rows
from fla.linearization.report import likelihood
from fla.linearization.teacher import mixer_of, softmax_layers
from tests.linearization.support import mixer_error
from tests.serving.support import chat_tokenizer
from tests.support.manual import run_page
from tests.support.tiny_models import uncached

STEP = 8 * 32  # tokens


class Steps(TrainerCallback):
    def __init__(self, stop_at=None):
        self.count, self.stop_at = 0, stop_at

    def on_step_begin(self, *args, **kwargs):
        if self.count == self.stop_at:
            raise KeyboardInterrupt
        self.count += 1


def changed(model, before):
    return {key for key, x in model.state_dict().items() if not torch.equal(x, before[key])}


def weights(model):
    return {key: x.clone() for key, x in model.state_dict().items()}


def test_the_student_ends_far_closer_than_it_began_and_reloads(teacher, rows, held_out, tmp_path):
    before, steps = weights(teacher), Steps()
    student = train_hybrid(teacher, rows, 80 * STEP + 100, callbacks=[steps])
    assert steps.count == 80 and not changed(teacher, before) and len(softmax_layers(student)) == 1
    start = fla.linearize(teacher, keep=softmax_layers(student), sample=rows)
    assert likelihood(student, teacher, held_out)["kl"] < likelihood(start, teacher, held_out)["kl"] / 4
    student.save_pretrained(tmp_path)
    ids = held_out.long()
    assert torch.equal(uncached(AutoModelForCausalLM.from_pretrained(tmp_path), ids), uncached(student, ids))


@pytest.mark.parametrize("mixer", ["gated_deltanet", "kda", "gla", "mamba2"])
def test_aligning_alone_trains_only_the_new_mixers(teacher, rows, held_out, mixer):
    student = fla.linearize(teacher, mixer, [1, 2, 3], sample=rows)
    before, start = weights(student), mixer_error(student, teacher, held_out)
    align(student, teacher, rows, 25 * STEP)
    assert mixer_error(student, teacher, held_out) < start / 2
    assert changed(student, before) == {key for key in before if key.startswith("model.layers.0.attn.")}


def test_distilling_alone_trains_the_blocks_from_a_teacher_in_16_bits(teacher, rows, held_out):
    student = fla.linearize(teacher.bfloat16(), keep=0.5, sample=rows)
    assert student.dtype == torch.bfloat16
    before, start = weights(student.float()), likelihood(student, teacher, held_out)["kl"]
    distill(student, teacher, rows, 12 * STEP)
    assert likelihood(student, teacher, held_out)["kl"] < 0.75 * start
    assert changed(student, before) == {key for key in before if key.startswith("model.layers.")}
    assert all(x.requires_grad and x.grad is None for x in student.parameters()) and not student.training


def test_choosing_keeps_the_layers_that_are_replaced_worst(teacher, rows):
    student = fla.linearize(teacher, keep=0, sample=rows)
    for layer in (1, 2):
        mixer_of(student, layer).o_proj.weight.data.mul_(-30)
    assert choose_layers(student, teacher, rows[:4], 0.5) == [1, 2]
    assert softmax_layers(teacher) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error:.*checkpointing:FutureWarning")
def test_an_interrupted_run_resumes_to_the_same_weights(teacher, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_FEWEST_STEPS_BETWEEN_CHECKPOINTS", 3)

    def run(steps, **options):
        torch.manual_seed(0)
        return train_hybrid(teacher, rows, 10 * STEP, callbacks=[steps], **options)

    with pytest.raises(KeyboardInterrupt):
        run(Steps(stop_at=2 + 4), checkpoints=tmp_path)
    (tmp_path / "distill/checkpoint-6").mkdir()  # as if it had been killed while saving
    resumed = run(steps := Steps(), checkpoints=tmp_path, gradient_checkpointing=True)
    assert steps.count == 5
    torch.testing.assert_close(resumed.state_dict(), run(Steps()).state_dict())
    assert not resumed.requires_grad_(False).get_input_embeddings()(rows[:1]).requires_grad  # no hook is left
    for change in ({"keep": 0.5}, {"start": "copy"}, {"batch_size": 4}):
        with pytest.raises(ValueError, match="holds a run whose"):
            run(Steps(), checkpoints=tmp_path, **change)


def test_a_stage_resumes_neither_another_run_nor_one_that_diverged(teacher, rows, tmp_path):
    def run(stage=align, keep=(1, 2, 3), text=rows, rate=1e30):
        stage(fla.linearize(teacher, keep=keep, sample=rows), teacher, text, 3 * STEP, rate=rate, checkpoints=tmp_path)

    for _ in range(2):
        with pytest.raises(ValueError, match="diverged"):
            run()
    changes = {"stage": {"stage": distill}, "mixers": {"keep": [0, 2, 3]}, "rows": {"text": rows // 2}}
    for name, change in (changes | {"rate": {"rate": 0.01}}).items():
        with pytest.raises(ValueError, match=f"holds a run whose {name} was"):
            run(**change)


def test_the_manuals_page(tmp_path, monkeypatch):
    page = run_page("linearize", tmp_path, monkeypatch)
    assert softmax_layers(AutoModelForCausalLM.from_pretrained("hybrid")) == page.layers and len(page.layers) == 1


def test_likelihood_equals_the_formulas(teacher, rows):
    student, ids = fla.linearize(teacher, sample=rows), rows[:6].long()
    ours, theirs = (uncached(model, ids).log_softmax(-1) for model in (student, teacher))
    perplexity = F.nll_loss(ours[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item()
    wanted = {"kl": (theirs.exp() * (theirs - ours)).sum(-1).mean().item(), "perplexity": perplexity}
    assert likelihood(student, teacher, ids) == pytest.approx(wanted, rel=1e-4)


def test_bad_arguments_are_refused_before_training(teacher, rows):
    student = fla.linearize(teacher.bfloat16(), sample=rows)
    with pytest.raises(ValueError, match="too little text"):
        train_hybrid(teacher, rows[:8], 100 * STEP)
    with pytest.raises(ValueError, match="one step takes 256"):
        train_hybrid(teacher, rows, 2 * STEP)
    with pytest.raises(ValueError, match="`rate` must be a positive number"):
        distill(student, teacher, rows, STEP, rate=0)
    with pytest.raises(ValueError, match="`student` has softmax attention wherever"):
        align(teacher, teacher, rows, STEP)
    with pytest.raises(ValueError, match="more than `keep=0`"):
        choose_layers(student, teacher, rows, 0)
    assert all(x.requires_grad and x.dtype == torch.bfloat16 for x in student.parameters())
    with pytest.raises(ValueError, match="are frozen"):
        align(student.requires_grad_(False), teacher, rows, STEP)
    with pytest.raises(ValueError, match="`max_tokens`"):
        text_rows(["text"], chat_tokenizer(), max_tokens=-1)


def test_rows_hold_the_documents_in_order_behind_a_start_token(text):
    tokenizer = chat_tokenizer()
    assert len(text) > 40000  # several pieces
    ids = [*tokenizer(text)["input_ids"], 256, *tokenizer("x" * 99)["input_ids"], 256]
    assert text_rows([text, "x" * 99], tokenizer, 50).flatten().tolist() == ids[: len(ids) // 50 * 50]
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    assert text_rows([text], tokenizer, 4, max_tokens=7).tolist() == [[257, *ids[:3]], [257, *ids[3:6]]]


def test_the_teacher_writes_chats_or_plain_text(teacher):
    tokenizer = chat_tokenizer()
    chats = written_rows(teacher, tokenizer, 200, 160)
    assert chats.shape == (2, 160) and not torch.equal(*chats)
    assert all(chat.startswith("user: ") and "assistant: " in chat for chat in tokenizer.batch_decode(chats))
    plain = written_rows(teacher, None, 24, 8)
    assert plain.shape == (3, 8) and plain[:, 0].tolist() == [256] * 3


@pytest.mark.gpu
def test_the_recipe_on_a_gpu_in_bfloat16(teacher, rows, held_out):
    teacher = teacher.to("cuda", torch.bfloat16)
    student = train_hybrid(teacher, rows, 80 * STEP)
    start = fla.linearize(teacher, keep=softmax_layers(student), sample=rows)
    assert likelihood(student, teacher, held_out)["kl"] < likelihood(start, teacher, held_out)["kl"] / 4
