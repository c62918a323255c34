"""`migrate`, which fills a fresh optimizer state with all of an old one that still fits.

It first makes a *plan*, which says for each new leaf which old leaves give its value. It then
checks that the run can resume from that plan, and only then makes any array.

Terms:
    new, old: The two *sides*: the fresh tree from `tx.init(params)`, and the trained one.
    state: One NamedTuple in such a tree, such as `ScaleByAdamState`. A *live* state still has its
        class, and a *restored* one is the dict that a checkpoint makes of it.
    label: The key under which `optax.partition` holds a transformation. Partitions may nest, so
        `state.labels` is a path, which is empty outside any partition.
    per-parameter leaf: A leaf that belongs to one parameter, such as `mu/head/kernel`. The model's
        own weights count as such leaves too.
    shared leaf: A leaf that belongs to its state as a whole, such as `count`.
    schedule count: A shared leaf at which a schedule may be read. See the table below.

States are *paired* with states, and then leaves are *matched* with leaves.

    the count of                          role             is a schedule count
    scale_by_schedule                     SCHEDULE_COUNT   yes
    a schedule in inject_hyperparams      SCHEDULE_COUNT   yes
    oe.nadam, with or without a schedule  COUNTER          yes
    optax.scale_by_adam, or an EMA        COUNTER          no
    MultiSteps, inject_hyperparams itself STEP             no

`COUNTERS` is the set of the first two roles. A `TrainState.step` is never a schedule count.

Modules, in reading order:
    migration          `migrate` itself, as a list of stages.
    plan               The plan's types, which all the stages share.
    leaves             Small questions about a leaf: its shape, its type of number, its count.
    state_pairing      Pairs new states with old ones. It relies on the next two.
    compatibility      Which states are compatible, so that they may pair.
    state_names        What the keys on the way to a state say about whose it is.
    model_changes      Checks `rename`, `stacked`, `resize` and `drop`, and applies them to paths.
    leaf_matching      Plans the per-parameter leaves of paired states. It relies on the next two.
    stacking           Matches numbered layers with their stack.
    adafactor          Tells which of Adafactor's factors is which after a resize.
    shared_leaves      Plans the counts and other shared leaves of paired states.
    schedule_counts    Plans the schedule counts again, across classes. It relies on the next one.
    schedule_history   Finds the old schedules under which a new schedule's parameters trained.
    weight_averages    Restarts an average that has new leaves, or raises an error for it.
    safety_checks      Raises an error for any other plan from which the run would resume wrongly.
    weight_copies      Starts a state's fresh copy of the weights from the migrated weights.
    filling            Makes the arrays that the plan describes. It relies on the next one.
    rearranging        Stacks, splits and resizes arrays.
    report             Lists what was started and dropped.

Types from `optax_ema._state`:
    Inventory: One side, listed: its `states`, all their `leaves`, and the model's `weights` among
        those. The last of the states is a stand-in that holds the leaves outside any state.
    ListedState: A state with its own leaves, which exclude those of any state that it wraps. `path`
        leads to it, `names` are the dict keys and NamedTuple fields on that way, and `kind`
        describes its class. `outer_names` are the names outside any wrapper. `route` is the path
        with more on each key, such as `keeps_order`, which is False in a plain dict, since JAX
        sorts those. `is_optimizer` is False for a mere container, such as a `TrainState`.
        `has_per_parameter_fields` is True if its class has per-parameter fields, as Adam's does.
    StateLeaf: An array (`value`) with its `state`, `field` and `role`. `path` leads to it within
        the field, and `tree_path` from the root. `name` is `path` as a user would write it, which
        differs only in keeping a last key "value" that is no NNX Variable's.
        Leaves and states hash by identity, so that they can be keys.
    Role: What a field is for, such as `MOMENT` or `COUNTER`. The rules here go by roles, so a new
        class of state needs only a row in the table of `_state/classes.py`.
"""

from optax_ema._migrate.migration import Migration, migrate

__all__ = ["Migration", "migrate"]
