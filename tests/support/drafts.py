"""The drafting rule by brute force."""


def draft_of(prompt, generated, max_ngram, cap):
    for size in range(min(max_ngram, len(generated)), 0, -1):
        for text in (prompt, generated):
            for start in range(len(text) - size):
                if text[start : start + size] == generated[-size:]:
                    return text[start + size :][: max(cap, 0)]
    return []


def within(budget, drafts, own_tokens):
    """Hands out what is left one token at a time."""
    granted, used = [[] for _ in drafts], sum(own_tokens)
    for row, draft in zip(granted, drafts, strict=True):
        for token in draft:
            if budget is None or used < budget:
                row.append(token)
                used += 1
    return granted


def replay(prompt, output, max_ngram, max_draft):
    """(drafted, accepted) for each pass that the fixed rule takes to reach `output`, which ends at its limit."""
    passes, count = [], 1
    while count < len(output):
        draft = draft_of(prompt, output[:count], max_ngram, min(max_draft, len(output) - count - 1))
        accepted = next((place for place, token in enumerate(draft) if token != output[count + place]), len(draft))
        passes.append((len(draft), accepted))
        count += accepted + 1
    return passes
