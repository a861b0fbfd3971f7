"""Converts tiny models with llama.cpp's own scripts, and runs them with its library.

The arguments are llama.cpp's source folder, and folders with `base`, `merged` and `llama.cpp` in
them. Each gets `merged.pt` and `adapted.pt`: the logits, or else the error. The models have no
tokenizer, so that one step of the converter is left out.
"""

import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import llama_cpp
import torch

SOURCE = Path(sys.argv[1])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import conversion  # noqa: E402

class_for = conversion.get_model_class


def without_tokenizer(*arguments, **options):
    class Model(base := class_for(*arguments, **options)):
        model_arch = base.model_arch
        no_mtp = True  # The published Qwen3.5 and Qwen3-Next have MTP layers, and these have none.

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    return Model


def convert(script, folder, *words):
    file = f"{folder}.gguf"
    sys.argv = [script, str(folder), "--outtype=f32", f"--outfile={file}", *words]
    with mock.patch.object(conversion, "get_model_class", without_tokenizer):
        runpy.run_path(str(SOURCE / script), run_name="__main__")
    return file


def logits_of(folder, adapter=None):
    model = llama_cpp.Llama(
        convert("convert_hf_to_gguf.py", folder),
        lora_path=adapter and convert("convert_lora_to_gguf.py", adapter, f"--base={folder}"),
        n_ctx=64,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
    )
    model.eval(range(7, 290, 9))
    return torch.tensor(model.scores[None, : model.n_tokens])


for case in map(Path, sys.argv[2:]):
    for name, folders in {"merged": ["merged"], "adapted": ["base", "llama.cpp"]}.items():
        try:
            torch.save(logits_of(*(case / folder for folder in folders)), case / f"{name}.pt")
        except (Exception, SystemExit):
            torch.save(traceback.format_exc(), case / f"{name}.pt")
