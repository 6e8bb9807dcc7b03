"""One peer of the conversion benchmark, in the peer's own environment. Prints its time and its answers."""

import base64
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROMPT = "Convert this page to docling."
MOST_TOKENS = 2560  # more than any of the pages needs, so that a peer which loops loses little time


def llama_server(folder: str, images: list[str], threads: int, slots: int) -> tuple[float, list[str]]:
    """It reads no PDF, so it is given the pages as images, and their rendering is not timed."""
    from benchmarks.servers import started

    def read(image: str) -> str:
        url = f"data:image/png;base64,{base64.b64encode(Path(image).read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": MOST_TOKENS}
        request |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "stop": ["</doctag>"]}
        answer = http.post("/v1/chat/completions", json=request, timeout=None).raise_for_status().json()
        return answer["choices"][0]["message"]["content"]

    command = [
        *(Path(sys.executable).with_name("llama-server"), "--offline", "--special", "--cache-ram", 0),
        *("--model", f"{folder}/model.gguf", "--mmproj", f"{folder}/mmproj-model.gguf"),
        *("--threads", threads, "--parallel", slots, "--ctx-size", slots * 4096),
    ]
    with started(*command) as (http, _), ThreadPoolExecutor(slots) as pool:
        began = time.perf_counter()
        answers = list(pool.map(read, images))
        return time.perf_counter() - began, answers


def docling(pdf: str, threads: int) -> tuple[float, list[str]]:
    """Its preset for granite-docling, but in f32, since many CPUs have no arithmetic in bf16."""
    import torch
    from docling.datamodel.accelerator_options import AcceleratorOptions
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
    from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption
    from docling.pipeline.vlm_pipeline import VlmPipeline

    torch.set_num_threads(threads)
    engine = TransformersVlmEngineOptions(torch_dtype="float32")
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    model.model_spec.max_new_tokens = MOST_TOKENS
    options = VlmPipelineOptions(
        vlm_options=model, accelerator_options=AcceleratorOptions(num_threads=threads, device="cpu")
    )
    converter = DocumentConverter(
        format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
    )
    converter.initialize_pipeline(InputFormat.PDF)
    began = time.perf_counter()
    result = converter.convert(pdf)
    result.document.export_to_markdown()
    return time.perf_counter() - began, [page.predictions.vlm_response.text for page in result.pages]


if __name__ == "__main__":
    name, arguments = json.loads(sys.argv[1])
    print("", json.dumps({"llama_server": llama_server, "docling": docling}[name](**arguments)), sep="\n")
