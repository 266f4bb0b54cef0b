"""The makers' peak rates for dense 16-bit products that are summed in float32."""

import re

# TFLOP/s, by a regex for the end of the device's name. A laptop's GPU has no one rate.
TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "(H100|H200|GH200)( .*)?": 989,
    "A100([- ].*)?": 312,
    "A10": 125,
    "A10G": 70,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "V100-SXM.*": 125,
    "V100-PCIE.*": 112,
    "RTX 5090": 209.5,
    "RTX 5080": 112.6,
    "RTX 4090": 165.2,
    "RTX 4080": 97.5,
    "RTX 3090": 71,
    "RTX 3080": 59.5,
    "TPU v6( lite|e)": 918,
    "TPU v5( lite|e)": 197,
    "TPU v5p?": 459,
    "TPU v4": 275,
}


def peak_of(device_kind: str) -> float | None:
    """The operations a second of one such device, if they are known."""
    for name, teraflops in TERAFLOPS.items():
        if re.search(rf"\b{name}$", device_kind):
            return teraflops * 1e12
    return None
