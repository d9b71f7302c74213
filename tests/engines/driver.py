"""Runs inside an engine's own environment: `python driver.py ENGINE`, with one job for each line of input.

Imports take most of an engine's start-up, so they are done once, and each job runs in a fork.
A job gives `options` for the engine, `env`, a `log` file, a `result` file, and `steps`: [method, argument...],
or else `inside`: [function, argument...]. Among the options, `words` is a command line for the engine's own parser,
and `secondary` a folder that Qwen3 is made to take more weights from.
"""

import gc
import json
import multiprocessing
import os
import signal
import sys
import traceback
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

TIMEOUT = 1500


class Vllm:
    LOADER = "vllm.model_executor.model_loader", "BaseModelLoader"
    QWEN3 = "vllm.model_executor.models.qwen3"

    @staticmethod
    def preload():
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_ALLOW_INSECURE_SERIALIZATION="1")
        import_module("vllm.entrypoints.llm")
        import_module("vllm_cpu_standin.worker")
        for module in ("model_executor.models.transformers", "v1.executor.multiproc_executor", "v1.engine.core"):
            import_module(f"vllm.{module}")
        # vLLM looks into a model class in a new interpreter, to keep CUDA out of this one.
        import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()

    @staticmethod
    def parse(words):
        from vllm.entrypoints.cli.serve import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        given = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
        return {"model": given.model_tag, "quantization": given.quantization, "override": given.hf_overrides}

    def __init__(self, stack, model, tp=1, pp=1, ep=False, override=None, lora=None, **options):
        import torch
        from vllm import LLM
        from vllm.v1.executor import multiproc_executor

        multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
        if options.get("language_model_only"):  # the model's module still imports torchvision
            sys.path.append(str(Path(__file__).parent / "standins/sglang/src"))
        if options.get("enforce_eager", True):  # vLLM would still compile some helpers
            torch.compiler.set_stance("force_eager")
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
        defaults = {"enforce_eager": True, "max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**24}
        parallel = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "enable_expert_parallel": ep}
        options |= {"hf_overrides": override} if override else {}
        options |= {"enable_lora": True, "lora_dtype": options["dtype"]} if lora else {}
        self.lora = lora
        self.llm = LLM(model, skip_tokenizer_init=True, max_logprobs=-1, **defaults | parallel | options)
        stack.callback(self.llm.llm_engine.engine_core.shutdown)
        # A forked worker does not notice the shutdown, which would wait for it.
        stack.callback(lambda: [worker.kill() for worker in multiprocessing.active_children()])

    def scores(self, ids, vocabulary, adapted=False):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        wanted = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=vocabulary, logprobs=vocabulary)
        adapter = LoRARequest("adapter", 1, self.lora) if adapted else None
        (result,) = self.llm.generate([{"prompt_token_ids": ids}], wanted, use_tqdm=False, lora_request=adapter)
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        return [[row[token].logprob for token in range(vocabulary)] for row in rows]

    def decoded(self, ids, vocabulary):
        from vllm import SamplingParams

        wanted = SamplingParams(temperature=0, max_tokens=2, logprobs=vocabulary, ignore_eos=True)
        (output,) = self.llm.generate([{"prompt_token_ids": ids}], wanted, use_tqdm=False)[0].outputs
        return output.token_ids[0], [output.logprobs[1][token].logprob for token in range(vocabulary)]

    def reload(self, model):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": model})
        self.llm.reset_prefix_cache()

    def update(self, file):
        from safetensors.torch import load_file

        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": list(load_file(file).items())})
        self.llm.reset_prefix_cache()


class Sglang:
    LOADER = "sglang.srt.model_loader.loader", "DefaultModelLoader"
    QWEN3 = "sglang.srt.models.qwen3"

    @staticmethod
    def preload():
        os.environ.update(import_module("sglang_cpu_standins").ENVIRONMENT)
        import_module("sglang.srt.entrypoints.engine")
        import_module("sglang.srt.managers.tp_worker")
        import_module("sglang.srt.models.registry")
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None

    @staticmethod
    def parse(words):
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs

        load_plugins()
        ServerArgs.add_cli_args(parser := ArgumentParser())
        given = parser.parse_args(words)
        override = json.loads(given.json_model_override_args)
        return {"model": given.model_path, "quantization": given.quantization, "override": override}

    def __init__(self, stack, model, tp=1, pp=1, ep=False, override=None, lora=None, **options):
        from sglang.srt.entrypoints.engine import Engine
        from sglang_cpu_standins import ENGINE_ARGS, cpu_environment

        stack.enter_context(cpu_environment())
        options |= {"tp_size": tp, "pp_size": pp, "ep_size": tp if ep else 1, "log_level": "info"}
        options |= {"json_model_override_args": json.dumps(override)} if override else {}
        if lora:
            options |= {"lora_paths": [f"adapter={lora}"], "lora_backend": "torch_native"}
            import_module("sglang_cpu_standins.memory").unpin()
        self.engine = Engine(model_path=model, skip_tokenizer_init=True, **ENGINE_ARGS | options)
        stack.callback(self.engine.shutdown)

    def scores(self, ids, vocabulary, adapted=False):
        found = self._generate(ids, vocabulary, 1, logprob_start_len=0, lora_path="adapter" if adapted else None)
        rows = [*found["meta_info"]["input_token_ids_logprobs"][1:], *found["meta_info"]["output_token_ids_logprobs"]]
        return [[entry[0] for entry in row] for row in rows]

    def decoded(self, ids, vocabulary):
        found = self._generate(ids, vocabulary, 2)
        return found["output_ids"][0], [entry[0] for entry in found["meta_info"]["output_token_ids_logprobs"][1]]

    def reload(self, model):
        return self.engine.update_weights_from_disk(model)[:2]

    def update(self, file):
        from safetensors.torch import load_file

        tensors = list(load_file(file).items())
        self.engine.begin_weight_update()
        for bucket in (tensors[::2], tensors[1::2]):  # which parts the shards of fused layers
            self.engine.update_weights_from_tensor(bucket, flush_cache=False)
        return self.engine.end_weight_update()

    def _generate(self, ids, vocabulary, tokens, **options):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        options |= {"return_logprob": True, "token_ids_logprob": list(range(vocabulary))}
        return self.engine.generate(input_ids=ids, sampling_params=sampling, **options)


def look_inside(kind, job):
    """Call a function of inside.py on the model once it is loaded, and stop there."""
    module, owner = kind.LOADER
    loader, (function, *arguments) = getattr(import_module(module), owner), job["inside"]
    load_model = loader.load_model

    def load_and_look(self, **options):
        loader.load_model = load_model
        model = load_model(self, **options)
        with import_module("torch").no_grad():
            result = getattr(import_module("inside"), function)(model, options, *arguments)
        Path(job["result"]).write_text(json.dumps([result]))
        os.killpg(0, signal.SIGKILL)

    loader.load_model = load_and_look
    if kind is Sglang:  # its front end would stop for want of an image processor, before the worker is done
        front_end = import_module("sglang.srt.managers.tokenizer_manager").TokenizerManager
        nothing = dict.fromkeys(("tokenizer", "processor", "mm_processor", "async_dynamic_batch_tokenizer"))
        front_end.init_tokenizer_and_processor = lambda self: vars(self).update(nothing)


def run(kind, job):
    os.setpgid(0, 0)
    signal.alarm(TIMEOUT)
    os.environ.update(job["env"])
    with Path(job["log"]).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if job["inside"]:
        look_inside(kind, job)
    try:
        with ExitStack() as stack:
            options = job["options"]
            options |= kind.parse(options.pop("words")) if "words" in options else {}
            if folder := options.pop("secondary", None):
                source = import_module(kind.LOADER[0]).DefaultModelLoader.Source(folder, None)
                import_module(kind.QWEN3).Qwen3ForCausalLM.secondary_weights = [source]
            engine = kind(stack, **options)
            results = [getattr(engine, method)(*arguments) for method, *arguments in job["steps"]]
            Path(job["result"]).write_text(json.dumps(results))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kind = {"vllm": Vllm, "sglang": Sglang}[sys.argv[1]]
    gc.disable()
    kind.preload()
    import_module("mixedq.engines.serving.session")
    import_module("mixedq.backends.cpu")
    gc.freeze()  # or each of the engines' collections would copy the whole heap into the fork
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            run(kind, json.loads(line))
        try:
            os.waitpid(child, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # the job's workers
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    main()
