"""Made-up result files, in the forms of docs/results.md."""

import json

IDENTITY = {"hw": "h100", "model": "org/model", "framework": "kaon", "precision": "fp8", "image": "kaon:0.1"}


def with_additions(result, kaon):
    return result if kaon is None else {**result, "kaon": {"format_version": 1, **kaon}}


def fixed(conc, tput, e2el, kaon=None, **fields):
    result = {**IDENTITY, "conc": conc, "isl": 1024, "osl": 1024, "tp": 1, "spec_decoding": "none"}
    figures = {"tput_per_gpu": tput, "median_e2el": e2el, "median_intvty": 200 / conc, "median_ttft": 0.25}
    return with_additions(result | figures | fields, kaon)


def agentic(conc, tput, e2el, hits=0.8, best=0.9, kaon=None, **fields):
    def spread(p90):
        return {"mean": p90 / 3, "p50": p90 / 2, "p90": p90}

    metrics = {
        "latency": {"e2el": spread(e2el), "ttft": spread(e2el / 10), "intvty": spread(1000 / e2el)},
        "throughput": {"per_gpu": {"total_tput_tps": tput, "output_tput_tps": tput / 100}},
        "cache": {"theoretical_cache_hit_rate": best},
    }
    result = {**IDENTITY, "conc": conc, "tp": 1, "scenario_type": "agentic-coding", "kv_offloading": "none"}
    measured = {"request_metrics": metrics, "server_metrics": {"cache": {"overall_cache_hit_rate": hits}}}
    return with_additions(result | measured | fields, kaon)


def scores(strict, flexible, kaon=None, **fields):
    row = {**IDENTITY, "conc": 16, "em_strict": strict, "em_flexible": flexible, "n_eff": 200}
    return with_additions(row | fields, kaon)


def failure(conc, error, kaon=None, **fields):
    result = {**IDENTITY, "conc": conc, "isl": 1024, "osl": 1024}
    return with_additions(result | fields, {"error": error, **(kaon or {})})


def write_run(folder, points=(), evals=(), failures=()):
    folder.mkdir(parents=True)
    for kind, results in {"agg": points, "eval": evals, "failed": failures}.items():
        for i, result in enumerate(results):
            (folder / f"{kind}_{i}.json").write_text(json.dumps(result, indent=2))
    return folder
