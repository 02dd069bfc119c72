"""The papers to cite for methods and benchmarks. Their entries are in `published/references.bib`."""

import re
from collections.abc import Collection
from pathlib import Path

from registry.results import ProtocolFacts
from reports.folder import Folder

METHOD_PAPERS = {
    "agmtr": "bi2025agmtr",
    "apm": "chen2024apm",
    "asgnet": "li2021asgnet",
    "bam": "lang2022bam",
    "cyctr": "zhang2021cyctr",
    "dcpnet": "lang2022dcp",
    "dmnet": "bi2023dmnet",
    "fptrans": "zhang2022fptrans",
    "hdmnet": "peng2023hdmnet",
    "hsnet": "min2021hsnet",
    "ntrenet": "liu2022ntrenet",
    "pfenet": "tian2022pfenet",
    "protoformer": "cao2024protoformer",
    "r2net": "lang2023r2net",
    "sccan": "xu2023sccan",
    "scl": "zhang2021scl",
    "patnet": "lei2022patnet",
    "abcdfss": "herzog2024abcdfss",
}
"""By the method's registered name, which is also its name in a published table, in lower case."""
BENCHMARK_PAPERS = {
    "isaid": "zamir2019isaid yao2021sdm",
    "isaid512": "zamir2019isaid",
    "loveda": "wang2021loveda bi2023dmnet",
    "pascal": "everingham2010voc hariharan2011sbd shaban2017oslsm",
    "coco": "lin2014coco nguyen2019fwb",
    "coco2pascal": "lin2014coco everingham2010voc",
    "pascal2deepglobe": "everingham2010voc demir2018deepglobe lei2022patnet",
    "pascal2fss1000": "everingham2010voc li2020fss1000 lei2022patnet",
    "pascal2isic": "everingham2010voc codella2019isic tschandl2018ham lei2022patnet",
    "pascal2suim": "everingham2010voc islam2020suim herzog2024abcdfss",
    "pascal2xray": "everingham2010voc jaeger2014xray lei2022patnet",
}
"""Those of the data, and then that of the folds or the protocol."""


def method_keys(method: str) -> list[str]:
    """Returns the BibTeX keys of a method: none if it has no paper that we know."""
    return METHOD_PAPERS.get(method.lower(), "").split()


def benchmark_keys(facts: ProtocolFacts) -> list[str]:
    """Returns the BibTeX keys of a benchmark: none for a user's own, whatever its name."""
    return [] if facts.definition else BENCHMARK_PAPERS.get(facts.benchmark, "").split()


def used_keys(folder: Folder) -> set[str]:
    """Returns the keys of the methods and the benchmarks of a folder's results and profiles."""
    methods = {*(result.model.method for result in folder.results), *(profile.method for profile in folder.profiles)}
    benchmarks = {key for result in folder.results for key in benchmark_keys(result.protocol)}
    return benchmarks | {key for method in methods for key in method_keys(method)}


def keys_in(bibtex: str) -> set[str]:
    """Returns the keys of the entries in a BibTeX file's text."""
    return set(re.findall(r"@\w+\s*[{(]\s*([^\s,]+)\s*,", bibtex))


def bibliography(keys: Collection[str]) -> str:
    """Returns a BibTeX file with our entries for those keys, or nothing if we have none of them."""
    entries = (Path(__file__).parent / "published" / "references.bib").read_text("utf-8").strip().split("\n\n")
    used = [entry for entry in entries if keys_in(entry) & {*keys}]
    return "\n\n".join(["% The papers of the methods and data sets that were used.", *used]) + "\n" if used else ""
