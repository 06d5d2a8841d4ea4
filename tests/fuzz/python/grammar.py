"""The pieces that programs are made of, by what they give and by the habit that they show.

`$name` is a hole, which `programs.Writer` fills from the table of that name, or else with its own
method. Holes such as `$state1`, with one digit, get the same text throughout a piece. The habit ""
is in every program. Every `$vector` broadcasts with `$x`, which has 3 columns.
"""

VECTOR = {
    "": ("$x", "$x * $weight", "$state * $weight", "$x * $number", "$state * $number"),
    "cuts": (
        *("$state.detach() * $weight", "$x * $weight.detach()", "$weight.data * $x"),
        *("($x * $weight if $test else $x)", "($weight if $test else $weight)"),
        *("torch.zeros_like($weight)", "($weight > $x) * $x", "$weight * 0", "h", "h.detach()"),
        "($state1.sqrt() if ($state1 > 0.11).all() else $x)",
        "(($state * 0).sqrt(), $x * $weight)[1]",
        *("torch.where($x > 0, $weight, $x)", "$weight.sign() * $x", "$weight.sum().item() * $x"),
        *("max($weight.sum(), $x.sum())", "$weight.clone().zero_()", "$x.clone().copy_($weight)"),
    ),
    "settings": (
        *("$x * $setting", "$state * $setting", "$activation($x)", "$x * $constant"),
        *("$x * torch.tensor($ndarray)", "$x * torch.from_numpy($ndarray)", "$x * $keyed"),
    ),
    "identity": ("$x * $alias", "$state * $alias"),
    "layout": ("$matrix.sum(0)", "$matrix[0] * 0.5", "$matrix.reshape(-1)[:3] * 0.5"),
    "numbers that become tensors": (
        *("($loose * $weight).sum()", "$loose * $x", "($x if $optional1 is None else $optional1)"),
        "torch.as_tensor($loose, dtype=torch.float64).sum()",
    ),
    "implicit calls": ("Scaled($x) * $number", "Scaled($state).x", "Box($vector).get()"),
    "lists": (
        *("($list1[-1] if $list1 else $x)", "sum($list, $x) * 0.2"),
        *("$x / (1 + $length)", "$state / (1 + $length)"),
        "($list1[-2] if len($list1) > 1 else $x)",
        "($list1[len($list1) // 2] if $list1 else $x)",
    ),
    "handlers": ("attempt(lambda: $risky, $x)",),
    "modes": ("untracked($state)", "($x.detach().float() @ torch.eye(3)).double()"),
    "custom gradients": (
        *("Reverse.apply($state, $number)", "Reverse.apply($weight, $number)"),
        *("Late.apply($state, lambda: $late)", "Late.apply($weight, product_width)"),
        *("OneSided.apply($state, $weight)", "Needy.apply($state, $weight)"),
        *("Fork.apply($state)[0]", "Fork.apply($weight)[1]", "torch.mul(*Fork.apply($state))"),
    ),
    "modules": ("$module($x)", "$module($x + $state)"),
    "closures": (
        *("(lambda v: v * $state)($vector)", "(lambda v=$state: v * $weight)()"),
        *("sum(v * 0.5 for v in ($x, $vector))", "functools.reduce(torch.mul, [$x, $weight])"),
        *("$getter()", "$getter()", "next(halves($state))"),
        "(torch.tanh if $test else lambda v: v * $weight)($vector)",
    ),
    "containers": (
        *("$box.value", "$box.value", "$table.get('b', $x)", "sum($table.values()) * 0.3"),
        *("$window[0]", "sum($window) * 0.3", "$pair.first", "$pair[1]"),
    ),
}

NUMBER = {
    "": ("0.7", "($integer % 5 / 4)"),
    "settings": ("$setting",),
    "attributes": ("getattr($marked, 'gain', 0.25)",),
    "implicit calls": (
        *("($integer % 5 / 4)", "($integer % 5 / 4)", "($integer % 5 / 4)", "math.sin($t)"),
        *("float(np.cos($t))", "{torch.Tensor: 0.5}.get(type($state), 0.9)"),
    ),
    "big integers": ("($integer % 7 / 6)", "2 ** -$t", "(10 / $counter)", "math.log($counter, 99)"),
    "lists": ("(1 / (1 + $length))",),
    "flags": (
        *("$level", "$level", "($level % 0.75)", "($flag + 0.5)", "(len($word) / 5)"),
        *("min($level, 1)", "($flag and 0.3 or $level)"),
    ),
    "modes": ("(product_width() / 4)", "(0.5 if torch.is_grad_enabled() else 0.9)"),
    "shapes": ("(1 / len(xs))", "(xs.numel() / 50)", "(6**30 / len(xs) ** 30 % 1)"),
}

INTEGER = {
    "": ("$t", "$t", "($t + 1)", "len(xs)"),
    "implicit calls": (
        *("Clock($integer).checked", "Clock($integer).phase", "(Clock(1) + $integer)"),
        *("Clock(0)[$integer]", "Clock($integer)()", "Tick($integer).next", "Box($integer).value"),
        *("Guarded($integer).value", "(np.isscalar($t) + $t)", "dispatched($integer)"),
        *("isinstance($integer, numbers.Integral)", "(type($integer) is int)", "copy.copy($t)"),
        *("len(str($t * 4))", "int(f'{$t}')", "{1: 3, 2: 4}.get($t, 0)", "($t in (1, 3))"),
        *("hasattr($t, 'bit_length')", "len(json.dumps([$t * 4]))", "divmod($integer, 3)[1]"),
    ),
    "big integers": (
        *("$counter", "$counter", "($t + 2) ** 31", "($t << 62)", "($integer * 2**61)"),
        *("math.factorial($t + 19)", "($counter // 3)", "(-$counter)", "round($t / 2)"),
    ),
    "layout": ("$matrix.stride(0)",),
    "lists": ("$length",),
    "shapes": ("len(xs)", "xs.shape[1]", "len(xs) ** 29", "int(str(len(xs)))", "hash(len(xs))"),
}

LENGTH = {
    "": ("len($list)", "Path($list).size", "len(Path($list))", "Path($list).at_first"),
    "implicit calls": ("Path($list).size", "Path($list).count()", "operator.length_hint($list)"),
}

TEST = {
    "": ("$x.sum() > 0.137", "$x.sum() > 1.9", "$t % 2 == 0", "$t == 2", "$integer % 3 == 1"),
    "cuts": ("$x.sum() > 2.9", "$state.sum() > 0.137", "xs.sum() > 0.137", "$t > 9"),
    "settings": ("$setting > 0.45",),
    "identity": (
        *("$unmoved", "$unmoved", "$alias is $even", "$alias is not $even", "$state is $state"),
        *("$state is $x", "id($alias) == id($even)", "any($alias is v for v in [$even])"),
        *("($state if $test else $x) is $x", "$state1.double() is $state1", "$state is h"),
    ),
    "requires_grad": (
        *("$state.requires_grad", "$state.requires_grad", "($state * $x).requires_grad"),
        *("not $state.requires_grad", "$state.is_leaf", "$weight.requires_grad"),
    ),
    "layout": ("$matrix.is_contiguous()", "$matrix1.contiguous() is $matrix1"),
    "attributes": ("hasattr($marked, 'gain')",),
    "numbers that become tensors": (
        *("isinstance($loose, float)", "torch.is_tensor($loose)", "$optional is None"),
    ),
    "big integers": ("$counter > 2**63", "$counter > 0"),
    "lists": ("$length > 1", "not $list", "bool(Path($list))"),
    "modes": ("torch.is_grad_enabled()", "torch.is_autocast_enabled('cpu')"),
    "modules": ("$module.training",),
    "containers": ("$box is $box", "'b' in $table", "len($window) > 1", "$pair.first is h"),
    "flags": (
        *("$flag", "$flag", "$flag is True", "$word == 'up'", "$level > 0.6"),
        *("($test) and ($test)", "($test) or ($test)", "$flag == $flag"),
    ),
    "shapes": ("len(xs) > 6", "$t == len(xs) - 1", "xs.shape == (6, 2, 3)"),
}

# Vectors that raise on some iterations, or for some data.
RISKY = {
    "": (
        *("$x * (1 / ($t - 2))", "$x * (3 % ($t - 1))", "xs[$t + 1]", "xs[$t - 1]", "xs[$t * 2]"),
        *("$x * math.log(abs($t - 1))", "$x * math.sqrt($x.sum().item() + 3)"),
        *("$x * {0: 0.5, 1: 0.7}[$t]", "$x * [0.5, 0.7, 0.9][$t]", "$x * insist($test)"),
        "$x * int(($x.sum() + 3).sqrt().item())",
        "$x * (7 // ($x.sum() > -2).long())",
        "$x * F.one_hot(($x.sum() > 2).long() * 3, 3)",
        "$weight[($x.sum() > 2).long() * 3]",
        "torch.linalg.cholesky(($x.sum() + 3).reshape(1, 1))",
    ),
    "lists": ("$list[-1]", "torch.stack($list).mean(0)"),
}

ERROR = {
    "": (
        *("Exception", "Exception", "(ArithmeticError, LookupError, ValueError)"),
        "(ZeroDivisionError, IndexError, RuntimeError, RejectedError)",
    )
}

MODE = {
    "": (
        *("torch.no_grad()", "frozen()", "torch.enable_grad()", "torch.set_grad_enabled($t > 1)"),
        *("torch.autocast('cpu')", "torch.autocast('cpu', enabled=$t != 1)"),
    )
}

UPDATE = {
    "": (
        *("$state1 = torch.tanh($state1 + $vector)", "$state1 = $state1 * 0.5 + $vector"),
        "$state = $x + $vector",
    )
}

STATEMENT = {
    "": ("$update", "$update", "$branch", "$branch", "$jump"),
    "cuts": (
        *("if $test:\n    $state1 = $state1.detach()", "$branch", "$note = $state"),
        *("$note = ($state * 0).sqrt()", "$note = $x * $weight"),
    ),
    "identity": (
        *("$branch", "$branch", "$state1, $state2 = $state2, $state1", "$state = $state"),
        "if $test:\n    $state = $x",
    ),
    "requires_grad": ("$branch", "$branch", "$state1 = $state1.detach()"),
    "layout": (
        *("$matrix.reshape(-1)[1] = 0.25", "$matrix.contiguous().mul_(0.5)", "$branch"),
        *("$matrix.flatten()[2] += 1", "if $test:\n    $matrix1 = $matrix1.t()"),
    ),
    "attributes": ("$branch", "$update", "$marked.gain = $number"),
    "numbers that become tensors": (
        *("$branch", "$update", "if $test:\n    $loose1 = $loose1 + $x", "$loose = 0.5"),
    ),
    "lists": ("$update", "if $test:\n    $list.append($x * $weight)", "$list.extend([$x, $state])"),
    "handlers": (
        *["try:\n    $gamble\nexcept $error:\n    $update"] * 2,
        "try:\n    $update\n    $gamble\nexcept $error:\n    pass\nelse:\n    $update",
        "try:\n    $statement\nexcept $error:\n    pass\nfinally:\n    $update",
        *("with contextlib.suppress(Exception):\n    $gamble", "$gamble"),
        "try:\n    assert $test\nexcept AssertionError:\n    $update",
    ),
    "modes": (
        *("with $mode:\n    $statement", "if $test:\n    with $mode:\n        $update"),
        "with torch.no_grad():\n    if $test:\n        torch.set_grad_enabled(True)\n    $update",
        "with torch.autocast('cpu'):\n    if $test:\n"
        "        torch.set_autocast_enabled('cpu', False)\n"
        "    $state1 = $state1 * product_width() / 5",
    ),
    "closures": ("$inner_function", "$getter = lambda: $state", "$getter = lambda v=$x: v * 0.5"),
    "containers": (
        *("$box.value = $x + $vector", "$box1, $box2 = $box2, $box1", "$box = Box($x * $weight)"),
        *("$table['b'] = $x * $weight", "$table.pop('b', None)", "$table.update(a=$state)"),
        *("$window.append($state)", "$pair1 = $pair1._replace(first=$state)", "$branch"),
        *("$pair1 = Pair(*$pair1[::-1])", "$branch", "$branch"),
        *("$box1 = Box($box1.value * 0.5 + $x)", "$box = $box if $test else $box"),
    ),
    "flags": (
        *("$flag1 = not $flag1", "$flag = bool($test)", "$word = 'down'", "$branch", "$branch"),
        *("$level1 = $level1 / 2", "$level = $t % 2", "$level = $x.sum().item()", "$branch"),
    ),
    "nesting": ("$loop",),
    "checks": (
        "assert $x.sum() < 3.9, '{}: {}'.format($t, $state)",
        "assert ($test) or $x.sum() < 2.9",
        "if $x.sum() < 3.9:\n    $statement\nelse:\n    raise RejectedError($t)",
        "if $test:\n    if $x.sum() > 2.9:\n        raise ValueError(str($vector))\n    $update",
        *("assert ($vector).isfinite().all()", "$branch"),
    ),
}

BRANCH = {"": ("if $test:\n    $statement", "if $test:\n    $update\nelse:\n    $statement")}
GAMBLE = {"": ("$state1 = $state1 * 0.5 + $risky",)}

# The main loop, with what may stand around it.
MAIN = {
    "": ("$loop",),
    "handlers": ("$loop", "$loop", "try:\n    $loop\nexcept $error:\n    $update"),
    "modes": (
        *("$loop", "with torch.autocast('cpu'):\n    $loop"),
        "with torch.no_grad():\n    $switching_loop",
    ),
    "nesting": ("if $test:\n    $loop", "$loop\n$loop", "$loop\nelse:\n    $update"),
}

TABLES = {name.lower(): table for name, table in dict(vars()).items() if name.isupper()}
# What fills a hole where the pieces are nested deeply enough.
LEAVES = {
    "vector": "$x * $weight",
    "number": "0.7",
    "integer": "$t",
    "test": "$t == 2",
    "statement": "$update",
}
# Those that the tables do not name decide where values are kept.
HABITS = sorted({habit for table in TABLES.values() for habit in table if habit} | {"objects"})
