"""The networks that ``--architectures`` names."""

import difflib

from data_prep.errors import InputError

# The papers' tables, each with the paper's own network first. Table I also has U-Net-SCB, which is not built.
PRESETS = {
    "csa_table1": ("csa_dpunet", "dpunet", "unet", "ynet", "unetpp", "attention_unet", "focusnet_alpha"),
    "csa_table2": ("csa_dpunet", "cc_dpunet", "sa_dpunet"),
    "claw_table1": (
        *("claw_unet", "unet", "unetpp", "resunet", "channel_unet", "attention_unet", "r2unet"),
        *("resunet_attention", "unetpp_attention", "claw_unet_plain"),
    ),
}


def parse_architectures(text: str) -> tuple[str, ...]:
    """The networks in a comma-separated list of names and presets, without duplicates."""
    from networks import list_networks

    names = [name for word in text.replace(",", " ").split() for name in PRESETS.get(word, [word])]
    valid_names = [*list_networks(), *PRESETS]
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name.lower(), valid_names, 1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise InputError(f"There is no network or preset {name!r}.{hint} Choose from {', '.join(valid_names)}.")
    if len(set(names)) < 2:
        raise InputError(f"A comparison needs two networks or more, such as unet,dpunet, but got {text!r}.")
    return tuple(dict.fromkeys(names))
