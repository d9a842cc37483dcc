"""Where a server's limit is, and why it is there."""

from collections.abc import Mapping

from infer_prof.commands.capacity import figures
from infer_prof.commands.capacity.schema import Cause, Level, LoadedServer, ServerCapacity
from infer_prof.pages.text import counted, duration, number, rounded, size

SEARCH_USERS = 1024
_SEARCH_WITHIN = 0.1
_BUSY_CLIENT_CPU = 0.9
# Of a limit: a client that is later than this may have caused the miss.
_CLIENT_SHARE = 0.25
# Of the bandwidth. Above 1 the weights are not all read from that memory.
_AT_BANDWIDTH = (0.6, 1.0)
_SLOTS = {
    "ollama": "OLLAMA_NUM_PARALLEL",
    "openai": "-np in llama-server, --max-num-seqs in vLLM or --max-running-requests in SGLang",
}
_PREFILL_BATCH = {
    "ollama": "batch_size (Ollama's num_batch)",
    "openai": "-b in llama-server, --max-num-batched-tokens in vLLM or --chunked-prefill-size in SGLang",
}


def load_of(level: Level) -> float:
    return level["users"] or level["rate"] or 0


def title(level: Level) -> str:
    return counted(level["users"], "user") if level["users"] else f"{level['rate']:g} req/s"


def bracket(levels: list[Level]) -> tuple[Level | None, Level | None]:
    """The highest level below every miss, and the lowest miss."""
    miss = min((each for each in levels if not each["meets_slo"]), key=load_of, default=None)
    below = (each for each in levels if miss is None or load_of(each) < load_of(miss))
    return max(below, key=load_of, default=None), miss


def _is_confirmed(best: Level | None, levels: list[Level]) -> bool:
    return best is not None and sum(load_of(each) == load_of(best) for each in levels) > 1


def next_users(levels: list[Level]) -> int | None:
    """Doubles until a miss, bisects, and runs the answer again. If that misses, the search goes on below it."""
    best, miss = bracket(levels)
    if best is None:
        return None if miss else 1
    users = int(load_of(best))
    if miss is None and users < SEARCH_USERS:
        return 2 * users
    if miss and load_of(miss) - users > max(1, _SEARCH_WITHIN * users):
        return int(users + load_of(miss)) // 2
    return None if _is_confirmed(best, levels) else users


def _slots(server: LoadedServer, levels: list[Level]) -> int | None:
    """The most that ever decoded at once, if more than that were sent together, and had no long prompt to wait for."""
    # One that went out late, stopped early or came in one piece may overlap no other, whatever the slots.
    early_s = min((each["end_s"] for each in server["burst"] if each["answer"]), default=0.0) / 2
    sent = figures.answers(each for each in server["burst"] if each["sent_s"] < early_s)
    whole = [
        each for each in sent if each["new_tokens"] >= server["burst_tokens"] and "itl_s" not in each.get("missing", {})
    ]
    most = max([figures.most_decoding(server["burst"]), *(each["most_decoding"] for each in levels)])
    return most if 0 < most < len(whole) else None


def of(server: LoadedServer, levels: list[Level], slo: Mapping[str, float]) -> ServerCapacity:
    (best, miss), slots = bracket(levels), _slots(server, levels)
    cause, reason = None, server["error"] or "No level was finished."
    if miss:
        cause, reason = _why(server, miss, slots, slo)
        reason = f"At {title(miss)}, {reason}"
    elif best:
        reason = f"Every level met the SLO, so the limit is {title(best)} or more."
        if slots:
            reason += f" Requests already queue behind {counted(slots, 'slot')}. Raise {_SLOTS[server['kind']]}."
    most = {
        "max_users": best["users"] if best else 0 if miss and miss["users"] == 1 else None,
        "max_rate": best["rate"] if best else None,
    }
    missing = {key: f"No level of --{key[4:]} met the SLO, or none was run." for key in most if most[key] is None}
    if slots is None:
        missing["slots"] = "No short request was seen to wait for another to end, so there may be more than were used."
    return {
        "runtime": server["runtime"],
        "slots": slots,
        "max_users": None if most["max_users"] is None else int(most["max_users"]),
        "max_rate": most["max_rate"],
        "is_confirmed": _is_confirmed(best, levels),
        "cause": cause,
        "reason": reason,
        "missing": missing,
    }


def _why(server: LoadedServer, level: Level, slots: int | None, slo: Mapping[str, float]) -> tuple[Cause, str]:
    own, outcomes, lag_s = figures.measured(level), level["outcomes"], level["client_lag_s"]
    name, misses = max(level["misses"].items(), key=lambda item: item[1])
    # One late stamp is spread over all of a request's tokens.
    room_s = slo[name] * (
        max((each["new_tokens"] for each in figures.answers(own)), default=1) if name == "tpot" else 1
    )
    if "unsent" in outcomes or level["client_cpu"] > _BUSY_CLIENT_CPU or (misses and lag_s > _CLIENT_SHARE * room_s):
        unsent = next((f" {each['error']}" for each in own if each["outcome"] == "unsent"), "")
        return "client", (
            f"the client itself is the limit: it took {rounded(level['client_cpu'])} of a core, and ran up to "
            f"{duration(lag_s)} late. Give it a core of its own, or another machine.{unsent}"
        )
    if not own:
        return "errors", "no request fell in the window. Raise --seconds."
    if level["errors"] > misses:
        kind = max((each for each in outcomes if each != "ok"), key=outcomes.__getitem__)
        error = next(each["error"] for each in own if each["outcome"] == kind)
        return "errors", f"{level['errors']:,} of {counted(len(own), 'request')} got no whole answer. {error}"
    if name == "latency":
        whole_s, first_s = (figures.usual(own, key) - figures.usual(server["alone"], key) for key in (name, "ttft"))
        is_wait = first_s > whole_s / 2 if level["most_in_flight"] > 1 else _is_mostly_prefill(server)
        name = "ttft" if is_wait else "tpot"
    if name == "ttft" or not misses:
        return _of_waiting(server, level, slots)
    stalls = level["stall_share"] or 0
    is_stalled = figures.usual(own, name) * (1 - stalls) <= slo.get(name, 0) and stalls > 0.1
    if (
        is_stalled
        or stalls > 0.5
        or (name == "itl" and stalls > 0 and figures.usual(server["alone"], name) < slo[name])
    ):
        return "prefill", (
            f"prefill stalls others' decoding: new prompts take {rounded(stalls)} of the time between tokens. Shorten "
            f"or cache the prompts. For shorter stalls, lower {_PREFILL_BATCH[server['kind']]}."
        )
    return _of_decode(server, level)


def _is_mostly_prefill(server: LoadedServer) -> bool:
    return figures.usual(server["alone"], "ttft") > figures.usual(server["alone"], "latency") / 2


def _beside(seconds: float, alone_s: float, level: Level) -> str:
    return duration(seconds) + f", against {duration(alone_s)} alone" * (level["most_in_flight"] > 1)


def _of_waiting(server: LoadedServer, level: Level, slots: int | None) -> tuple[Cause, str]:
    own, prefill_s = figures.measured(level), figures.usual(server["alone"], "ttft")
    slowest = sorted(own, key=lambda each: -each["answer"]["arrivals_s"][0] if each["answer"] else 0)
    slowest = slowest[: max(level["misses"].get("ttft", 0), len(own) // 10, 1)]
    ahead = figures.in_flight(level["records"], [each["due_s"] for each in slowest])
    times = f"the slow first tokens take {_beside(figures.usual(slowest, 'ttft'), prefill_s, level)}."
    times += " The queue was still growing." * level["is_saturated"]
    if slots and (ahead >= slots).mean() >= 0.5:
        gain = " That may gain little, as a request is mostly prefill." * _is_mostly_prefill(server)
        return "slots", f"requests queue behind {counted(slots, 'slot')}: {times} Raise {_SLOTS[server['kind']]}.{gain}"
    # The requests that were still to be prefilled as each of the slow ones came.
    waiting = [{**each, "end_s": figures.tokens_s(each)[0]} for each in level["records"] if each["answer"]]
    prompts = 1 + figures.in_flight(waiting, [each["due_s"] for each in slowest]).mean()  # type: ignore[arg-type]
    if not ahead.any() or figures.usual(slowest, "ttft") < 2 * prompts * prefill_s:
        return "prefill", f"prefill is the limit: {times} Shorten or cache the prompts, or use a faster device."
    return "queue", (
        f"requests wait longer than slots and prefill explain: {times} See whether the server's KV cache is full, or "
        "other clients use it."
    )


def _of_decode(server: LoadedServer, level: Level) -> tuple[Cause, str]:
    alone_s = figures.usual(server["alone"], "tpot")
    step_s = figures.usual(figures.measured(level), "tpot") * (1 - (level["stall_share"] or 0))
    times = f"a step takes {_beside(step_s, alone_s, level)}."
    if (
        level["metrics"]["tpot_s"]
        and step_s
        and (weight_bytes := server["weight_bytes"])
        and (most := server["bandwidth_gb_s"])
    ):
        share = weight_bytes / step_s / 1e9 / most
        reading = f"Reading {size(weight_bytes)} of weights in that time is {rounded(share)} of {number(most)} GB/s."
        if _AT_BANDWIDTH[0] <= share <= _AT_BANDWIDTH[1]:
            remedy = "Use a smaller quantisation or model, or faster memory."
            return "bandwidth", f"decode has reached the memory bandwidth: {times} {reading} {remedy}"
        times += f" {reading}"
    if level["most_decoding"] > 1 and step_s > 1.2 * alone_s:
        remedy = f"Use a faster device, or trade waiting for speed: lower {_SLOTS[server['kind']]}."
        return "decode", f"decode slows as its batch grows to {level['most_decoding']}: {times} {remedy}"
    return "decode", f"decode is too slow: {times} Try infer-prof tune, a smaller model or a faster device."
