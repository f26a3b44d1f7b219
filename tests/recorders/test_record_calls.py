"""Where settings come from, and what recording does around a call."""

import copy
import threading
import warnings

import pytest
import torch
import transformers as tf
from helpers import DISTILGPT2, needs_ensemble, tiny

import decodekit as dk
from decodekit.recorders.transformers.replay import Replay
from decodekit.stages.own.custom import Custom

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:test_record_calls", "ignore:Using the model-agnostic default"
)

IDS = torch.tensor([[1, 7, 9, 7]])
SHORT = {"max_new_tokens": 5, "min_new_tokens": 5}


@pytest.fixture
def hf_model():
    return tiny("gpt2")


def recorded(hf_model, *args, **options):
    with dk.record(hf_model) as recording:
        hf_model.generate(*args, **options)
    (trace,) = recording.traces
    return trace


def origins(trace, *names):
    return [(getattr(trace.settings, name), trace.settings.origin(name)) for name in names]


def state(hf_model):
    return dict(vars(hf_model)), dict(hf_model._forward_hooks), hf_model.generation_config.to_dict()


def test_the_hidden_top_k_and_length_show_as_the_presets(hf_model):
    trace = recorded(hf_model, IDS, do_sample=True)
    assert origins(trace, "do_sample", "top_k", "max_new_tokens", "eos_token_id", "top_p") == [
        (True, "argument"),
        (50, "preset"),
        (20, "preset"),
        ((2,), "model config"),
        (1.0, "default"),
    ]


def test_a_keyword_beats_a_passed_config_which_beats_the_models(hf_model):
    hf_model.generation_config.update(do_sample=True, temperature=0.5, top_p=0.5, min_p=0.05)
    config = tf.GenerationConfig(do_sample=True, temperature=0.6, top_p=0.6, top_k=None)
    trace = recorded(hf_model, IDS, config, temperature=0.7)
    assert origins(trace, "temperature", "top_p", "min_p", "top_k") == [
        (0.7, "argument"),
        (0.6, "argument"),
        (0.05, "model config"),
        (50, "preset"),
    ]
    assert trace.rerun().settings == trace.settings


def test_a_keyword_of_none_switches_a_setting_off(hf_model):
    hf_model.generation_config.update(do_sample=True, top_p=0.5)
    assert recorded(hf_model, IDS, top_k=None, top_p=None).stages == ()
    assert not recorded(hf_model, IDS, do_sample=None).settings.sampling


def test_a_config_that_is_edited_between_calls_is_read_again(hf_model):
    with dk.record(hf_model) as recording:
        hf_model.generate(IDS, **SHORT)
        hf_model.generation_config.update(repetition_penalty=2.0, renormalize_logits=True)
        hf_model.generate(IDS, **SHORT)
    penalties = [origins(trace.rerun(), "repetition_penalty")[0] for trace in recording.traces]
    assert penalties == [(1.0, "default"), (2.0, "model config")]
    assert recording.notes == ["The stage renormalize_logits comes from the model's config."]


@pytest.mark.parametrize(
    ("configured", "call", "steps"),
    [
        ({}, {"max_length": 9}, 5),
        ({"max_length": 9}, {}, 5),
        ({"max_length": 3}, {"max_new_tokens": 6}, 6),
        ({"max_new_tokens": 6}, {"max_length": 3}, 6),
        ({"max_new_tokens": 6}, {"max_length": 7, "max_new_tokens": None}, 3),
        ({}, {"max_new_tokens": 9, "stopping_criteria": [tf.MaxLengthCriteria(6)]}, 2),
    ],
)
def test_the_length_limit_is_the_one_that_transformers_applied(hf_model, configured, call, steps):
    hf_model.generation_config.update(**configured)
    trace = recorded(hf_model, IDS, suppress_tokens=[2], **call)
    assert (len(trace.steps), trace.finish_reason) == (steps, "length")
    assert trace.rerun().token_ids == trace.token_ids


def test_max_length_counts_padding_and_the_trace_says_so(hf_model):
    padded = torch.tensor([[0, 0, 1, 7]])
    trace = recorded(hf_model, padded, attention_mask=padded.sign(), max_length=7)
    assert len(trace.steps) == len(trace.rerun().steps) == 3
    assert trace.notes == ("max_length also counted 2 tokens of padding.",)


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize(
    "call",
    [
        {"eos_token_id": 50256},
        {"eos_token_id": torch.tensor([2, 3])},
        {"suppress_tokens": [3, 4000]},
        {"min_new_tokens": 50},
        {"top_k": -1},
        {"temperature": 0.0},
        {"do_sample": True, "min_p": 0.0, "top_k": 0},
        {"max_new_tokens": 10**6, "max_time": 0.0},
    ],
)
def test_odd_values_that_transformers_accepts_are_recorded(hf_model, call):
    with dk.record(hf_model) as recording:
        output = hf_model.generate(IDS, **{"max_new_tokens": 4} | call)
    assert recording.traces[0].token_ids == output[0, 4:].tolist()


def test_a_pipeline_is_recorded_and_its_own_defaults_are_not_called_arguments(real):
    model = real(DISTILGPT2)
    hf_model = copy.copy(model.hf_model)  # a pipeline may edit the model's configs
    hf_model.generation_config = copy.deepcopy(hf_model.generation_config)
    pipe = tf.pipeline("text-generation", hf_model, tokenizer=model.tokenizer, device="cpu")
    options = {"max_new_tokens": 4, "do_sample": True, "return_full_text": False}
    torch.manual_seed(0)
    with dk.record(pipe.model, pipe.tokenizer) as recording:
        answers = pipe(["The river", "Once upon a"], **options)
    assert [trace.text for trace in recording.traces] == [a[0]["generated_text"] for a in answers]
    assert origins(recording.traces[0], "do_sample", "max_new_tokens", "temperature", "top_k") == [
        (True, "argument"),
        (4, "argument"),
        (0.7, "preset"),
        (50, "preset"),
    ]
    assert recording.notes == []


def test_a_trace_is_complete_as_soon_as_a_streamer_in_another_thread_ends(real):
    model, release = real(DISTILGPT2), threading.Event()
    hf_model, tokenizer = model.hf_model, model.tokenizer

    class Lingering(tf.TextIteratorStreamer):
        def end(self):
            super().end()
            release.wait(60)

    streamer = Lingering(tokenizer, skip_prompt=True, timeout=60)
    call = dict(tokenizer("One, two, three,", return_tensors="pt"), streamer=streamer)
    call |= {"max_new_tokens": 8, "stop_strings": [","], "tokenizer": tokenizer}
    with dk.record(hf_model, tokenizer) as recording:
        thread = threading.Thread(target=hf_model.generate, kwargs=call)
        thread.start()
        text = "".join(streamer)
    early = recording.traces[0]
    release.set()
    thread.join()
    assert (early.text + ",", early.finish_reason) == (text, "stop")
    assert recording.traces[0].text == early.text
    assert "generate" not in vars(hf_model)


def test_calls_that_overlap_in_threads_are_kept_apart(hf_model):
    barrier, outputs = threading.Barrier(2, timeout=60), {}

    def in_step(input_ids, scores):
        barrier.wait()
        return scores

    def work(last):
        ids = torch.tensor([[1, last]])
        output = hf_model.generate(ids, num_beams=2, logits_processor=[in_step], **SHORT)
        outputs[last] = output[0, 2:].tolist()

    with dk.record(hf_model) as recording:
        threads = [threading.Thread(target=work, args=(last,)) for last in (8, 9)]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    assert {trace.prompt_ids[1]: trace.token_ids for trace in recording.traces} == outputs
    assert recording.notes == []


def test_recordings_nest_repeat_and_end_in_any_order(hf_model):
    before, outer, inner = state(hf_model), dk.record(hf_model), dk.record(hf_model)
    outer.__enter__()
    hf_model.generate(IDS, max_new_tokens=1)
    with inner:
        hf_model.generate(IDS, max_new_tokens=2, num_beams=2)
        outer.__exit__(None, None, None)
        kept = hf_model.generate
        hf_model.generate(IDS, max_new_tokens=3)
    kept(IDS, max_new_tokens=4)
    with outer, outer:
        hf_model.generate(IDS, max_new_tokens=5)
    assert [trace.settings.max_new_tokens for trace in outer.traces] == [1, 2, 5]
    assert [trace.settings.max_new_tokens for trace in inner.traces] == [2, 3]
    assert state(hf_model) == before


def test_a_users_own_generate_attribute_is_called_and_put_back(hf_model):
    inner = hf_model.generate
    hf_model.generate = mine = lambda ids: inner(ids, **SHORT)
    assert len(recorded(hf_model, IDS).steps) == 5
    assert hf_model.generate is mine


def test_a_copy_made_while_recording_is_its_own_model(hf_model):
    other = tiny("gpt2", seed=5)
    with dk.record(hf_model) as recording:
        twin = copy.deepcopy(hf_model)
        twin.load_state_dict(other.state_dict())
        assert torch.equal(twin.generate(IDS, **SHORT), other.generate(IDS, **SHORT))
    assert recording.traces == []


def test_a_wrapped_model_is_recorded(hf_model):
    with dk.record(torch.nn.Sequential(hf_model)) as recording:
        output = hf_model.generate(IDS, **SHORT)
    assert recording.traces[0].token_ids == output[0, 4:].tolist()


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_passes_through_and_leaves_the_steps_so_far(hf_model, beams, error):
    def fail(input_ids, scores):
        if input_ids.shape[1] == 6:
            raise error("mine")
        return scores

    before = state(hf_model)
    with pytest.raises(error, match="mine"), dk.record(hf_model) as recording:
        hf_model.generate(IDS, logits_processor=[fail], num_beams=beams, **SHORT)
    (trace,) = recording.traces
    assert (len(trace.token_ids), trace.finish_reason) == (2, "cancelled")
    assert trace.notes == (f"The call ended with {error.__name__} after 2 steps: mine",)
    assert state(hf_model) == before


def test_a_call_that_transformers_refuses_leaves_a_note_that_says_why(hf_model):
    with pytest.raises(ValueError, match="top_q"), dk.record(hf_model) as recording:
        hf_model.generate(IDS, top_q=1)
    (note,) = recording.notes
    assert recording.traces == []
    assert "raised ValueError" in note and "top_q" in note


@pytest.mark.parametrize("beams", [1, 2])
def test_a_failing_recorder_does_not_touch_the_call(hf_model, monkeypatch, beams):
    follow, before = Replay.follow, state(hf_model)
    monkeypatch.setattr(Replay, "follow", lambda s, *a: 1 / 0 if s.steps else follow(s, *a))
    with pytest.warns(UserWarning, match="stopped early.*Zero"), dk.record(hf_model) as recording:
        output = hf_model.generate(IDS, num_beams=beams, **SHORT)
    assert torch.equal(output, hf_model.generate(IDS, num_beams=beams, **SHORT))
    (trace,) = recording.traces
    assert (len(trace.steps), trace.finish_reason) == (1, "cancelled")
    assert "stopped early" in trace.notes[0]
    assert state(hf_model) == before


def mixed():
    return {"assistant_model": tiny("gpt2", seed=1), "assistant_ensemble_weight": 0.5}


def custom():
    return {"custom_generate": lambda model, ids, **more: ids + 1}


def test_a_warning_that_is_made_an_error_waits_for_the_end_of_the_block(hf_model):
    with warnings.catch_warnings(action="error", category=UserWarning):  # noqa: SIM117
        with pytest.raises(UserWarning, match="custom_generate"), dk.record(hf_model):
            output = hf_model.generate(IDS, max_new_tokens=3, **custom())
    assert torch.equal(output, hf_model.generate(IDS, max_new_tokens=3, **custom()))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        pytest.param(mixed, "assistant_ensemble_weight", marks=needs_ensemble),
        (custom, "custom_generate"),
    ],
)
def test_an_unsupported_mode_runs_as_usual_and_says_that_it_has_no_trace(hf_model, call, reason):
    with pytest.warns(UserWarning, match=reason), dk.record(hf_model) as recording:
        output = hf_model.generate(IDS, max_new_tokens=4, **call())
    assert torch.equal(output, hf_model.generate(IDS, max_new_tokens=4, **call()))
    assert recording.traces == []
    assert reason in recording.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["generate", "generate_batch"])
def test_continuous_batching_runs_as_usual_and_is_named(method):
    hf_model, config = tiny("llama"), tf.GenerationConfig(max_new_tokens=3, eos_token_id=2)
    small = tf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    call = {"generation_config": config, "continuous_batching_config": small}

    def run():
        if method == "generate":
            return hf_model.generate(IDS, cache_implementation="paged", **call).tolist()
        (result,) = hf_model.generate_batch(IDS.tolist(), **call).values()
        return result.generated_tokens

    with pytest.warns(UserWarning, match="continuous batching"), dk.record(hf_model) as recording:
        ids = run()
    assert ids == run() != []
    assert recording.traces == []
    assert recording.notes == ["A call was not recorded: continuous batching is not supported."]


def test_only_processors_that_become_custom_stages_are_copied(hf_model, monkeypatch):
    copied, wrap = set(), Custom.wrap
    monkeypatch.setattr(Custom, "wrap", lambda p: copied.add(type(p).__name__) or wrap(p))
    own = [tf.TopPLogitsWarper(0.9)]
    recorded(hf_model, IDS, do_sample=True, logits_processor=own, renormalize_logits=True, **SHORT)
    assert copied - {"Custom"} == {"TopPLogitsWarper", "LogitNormalization"}


def test_a_generate_that_was_looked_up_earlier_draws_a_warning(hf_model):
    early = hf_model.generate
    with pytest.warns(UserWarning, match="looked up before"), dk.record(hf_model):
        early(IDS, **SHORT)


@pytest.mark.parametrize(
    ("kind", "inputs", "cause"),
    [
        ("gpt2", lambda m: {"inputs_embeds": m.get_input_embeddings()(IDS)}, "inputs_embeds"),
        ("t5", lambda m: {"encoder_outputs": m.get_encoder()(IDS)}, "encoder_outputs"),
        ("t5", lambda m: {"inputs": IDS, "decoder_input_ids": IDS}, "decoder had a prompt"),
        ("gpt2", lambda m: {"inputs": IDS, "token_type_ids": IDS}, "token_type_ids"),
    ],
)
def test_input_that_ids_cannot_express_is_recorded_but_cannot_run_again(
    kind, inputs, cause, tmp_path
):
    hf_model = tiny(kind)
    with pytest.warns(UserWarning, match=cause), dk.record(hf_model) as recording:
        output = hf_model.generate(**inputs(hf_model), **SHORT)
    (trace,) = recording.traces
    assert trace.token_ids == output[0, -5:].tolist()
    trace.save(tmp_path / "run")
    assert dk.Trace.load(tmp_path / "run").to_frame().prob.tolist() == [1.0] * 5
    assert trace.model is None


def test_right_padding_training_mode_and_nan_are_reported(hf_model):
    with pytest.warns(UserWarning, match="padded on the right"):
        recorded(hf_model, IDS, attention_mask=torch.tensor([[1, 1, 1, 0]]), **SHORT)
    with pytest.warns(UserWarning, match="training mode"):
        recorded(hf_model.train(), IDS, **SHORT)
    hf_model.eval().transformer.ln_f.bias.data[0] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        recorded(hf_model, IDS, max_new_tokens=2)


def test_a_trace_stays_within_its_byte_budget(real):
    hf_model = real(DISTILGPT2).hf_model
    with dk.record(hf_model, max_trace_bytes=450_000) as recording:  # two rows of logits
        output = hf_model.generate(IDS, do_sample=True, **SHORT)
    (trace,) = recording.traces
    assert trace.approximate_steps == [2, 3, 4]
    assert trace.token_ids == output[0, 4:].tolist()


def test_bad_arguments_are_refused_by_name(hf_model):
    with pytest.raises(ValueError, match="can generate, not str"):
        dk.record("gpt2")
    with pytest.raises(ValueError, match="tokenizer, not str"):
        dk.record(hf_model, "gpt2")
    with pytest.raises(ValueError, match="max_trace_bytes"):
        dk.record(hf_model, max_trace_bytes=-1)


def test_a_generate_with_a_loop_of_its_own_is_reported(hf_model):
    hf_model.generate = lambda ids: ids + 1
    with pytest.warns(UserWarning, match="loop of its own"), dk.record(hf_model) as recording:
        assert torch.equal(hf_model.generate(IDS), IDS + 1)
    assert recording.traces == []
