"""Names the hardware, since a figure means nothing without it."""

import subprocess

import cpuinfo


def describe_machine(device: str = "cpu") -> str:
    info = cpuinfo.get_cpu_info()
    features = [name for name in ("avx2", "avx512f", "avx512_vnni", "avx_vnni") if name in info["flags"]]
    cpu = f"{info['brand_raw']} (model {info.get('model')}; {', '.join(features)}), {info['count']} cores"
    if device == "cpu":
        return cpu
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return f"{subprocess.check_output(query, text=True).strip()} beside {cpu}"
