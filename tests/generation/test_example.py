import runpy
from unittest import mock

from transformers import AutoTokenizer

from support import ROOT, save_word_tokenizer, tiny_model


def test_the_examples_prompt_does_not_change_with_the_date(tmp_path):
    save_word_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = "w{{ strftime_now('%y') }} {{ messages[0].content }}"  # dated, as Granite's
    tokenizer.save_pretrained(tmp_path)
    (model := tiny_model()).save_pretrained(tmp_path)
    options = [f"--deepspeed_config={ROOT}/examples/fp8.json", f"--model={tmp_path}", "--prompt=w5"]
    with (
        mock.patch("sys.argv", ["generate.py", *options, "--max_new_tokens=1"]),
        mock.patch("narrowcast.init_inference", return_value=model),  # which would start a process group
        mock.patch("torch.distributed.destroy_process_group"),
        mock.patch.object(model, "generate", wraps=model.generate) as generate,
    ):
        runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
    assert generate.call_args.kwargs["input_ids"].tolist() == [[25, 5]]  # the year 2025, whenever it runs
