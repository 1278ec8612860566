"""Compares the verdict on a module with the verdict on its exported files: robust images, time and passes.

    python benchmarks/exported.py [MODEL] DATA --images 300 [--formats onnx,pt2,qdq,qoperator,dynamic]

A file's time includes loading and converting it. The last three formats are the ONNX file quantized to 8 bits by
onnxruntime. Each of those is also attacked with Square alone, which is what a file without gradients gets.
"""

import logging
import tempfile
import time
from pathlib import Path

import torch
from arguments import make_parser
from attacks import load_model_and_images

import askvit

STATIC_FORMATS = {"qdq": "QDQ", "qoperator": "QOperator"}
CALIBRATION_COUNT = 64


def write_quantized_file(source, path, method, images):
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        batches = iter([{"images": images[:CALIBRATION_COUNT].contiguous().cpu().numpy()}])

        def get_next(self):
            return next(self.batches, None)

    uint8 = quantization.QuantType.QUInt8
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    if method == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=uint8)
    else:
        quant_format = quantization.QuantFormat[STATIC_FORMATS[method]]
        quantization.quantize_static(
            path, path, CalibrationReader(), quant_format, activation_type=uint8, weight_type=uint8
        )


def write_file(model, data, file_format, directory):
    exported_path = directory / ("model.pt2" if file_format == "pt2" else "model.onnx")
    if not exported_path.exists():
        askvit.export(model, data, out=exported_path)
    if file_format in ("onnx", "pt2"):
        return exported_path
    path = directory / f"{file_format}.onnx"
    write_quantized_file(exported_path, path, file_format, data[0])
    return path


def run_evaluation(title, model, data, **options):
    """Print and return the result and its seconds."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    result = askvit.evaluate(model, data, **options)
    seconds = time.perf_counter() - start_time
    pass_counter = result.attacks[0].pass_counter
    print(
        f"{title}: {int(result.clean.sum())} correct, {int(result.robust.sum())} robust, reliable={result.reliable}, "
        f"{pass_counter.forward + pass_counter.backward:,} passes, {seconds:.1f} s "
        f"({time.process_time() - start_cpu_time:.1f} CPU s)",
        flush=True,
    )
    return result, seconds


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--formats", default="onnx,pt2")
    parser.add_argument("--square-queries", type=int, default=5000)
    arguments = parser.parse_args(argv)
    logging.getLogger("askvit").setLevel(logging.WARNING)

    model, *data = load_model_and_images(arguments.model, arguments.data, arguments.images, arguments.weights)
    data = tuple(data)
    print(f"{arguments.model}, {len(data[1]):,} images; {data[0].device}, {torch.get_num_threads()} threads")
    askvit.evaluate(model, data, first=8, attacks="fgsm")  # a warm-up
    expected, module_seconds = run_evaluation("module", model, data)
    with tempfile.TemporaryDirectory() as directory:
        for file_format in arguments.formats.split(","):
            path = write_file(model, data, file_format, Path(directory))
            result, seconds = run_evaluation(file_format, path, data)
            mismatch_count = int((result.robust != expected.robust).sum())
            print(f"  {mismatch_count} robust flags differ from the module's; {seconds / module_seconds:.2f}x its time")
            if file_format not in ("onnx", "pt2") and arguments.square_queries:
                run_evaluation("  scores only", path, data, attacks=f"square:queries={arguments.square_queries}")


if __name__ == "__main__":
    main()
