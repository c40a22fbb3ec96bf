"""MuJoCo models: how two differ, and changes and pushes for the length of one episode."""

import importlib
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.simulators import Env, Stepped

SECONDS_BETWEEN_PUSHES = 2.0
# Each holds what the model had before the changes of its last episode.
_SAVED = "_before_hookedmesa"
_CHANGED = "body_mass body_inertia geom_friction pair_friction dof_damping actuator_gear"
_CHANGED += " actuator_gainprm actuator_biasprm actuator_forcerange"
_COMPARED = {
    "body": "mass inertia ipos pos",
    "geom": "friction size solref solimp margin condim",
    "dof": "damping armature frictionloss",
    "jnt": "stiffness range",
    "actuator": "gear gainprm biasprm ctrlrange forcerange",
    "opt": "timestep gravity wind density viscosity integrator iterations",
}
_FREE_JOINT, _AFFINE_BIAS, _PUSH_STREAM = 0, 1, 7


class Setting(NamedTuple):
    """One change at one size.

    Attributes:
        parts: The channels, actions, bodies or joints that it acts on. By default, all.
        is_argument: Whether `name` is an argument of the environment.
    """

    name: str
    size: float
    parts: tuple[int, ...] | None = None
    is_argument: bool = False


def _model_of(env: Env) -> Any:
    mujoco, task = sys.modules.get("mujoco"), env.unwrapped
    model, data = getattr(task, "model", None), getattr(task, "data", None)
    is_mujoco = mujoco and isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData)
    return model if is_mujoco else None


def mujoco_model(env: Environment) -> Any:
    """Its MuJoCo model, or why it has none that can be changed."""
    if isinstance(env, GymEnvironment):
        with env.factory() as first, env.factory() as second:
            if (model := _model_of(first)) is not None:
                is_own = model is not _model_of(second)
                return model if is_own else "all instances of the environment share one model"
    return "it needs a MuJoCo model"


def model_differences(*both: Environment) -> list[str]:
    """Between two MuJoCo models of one build, such as "friction of foot_geom (0.9 to 1.9)"."""
    models, found = list(map(mujoco_model, both)), []
    for kind, names in () if any(isinstance(m, str) for m in models) else _COMPARED.items():
        for name in names.split():
            path = f"opt.{name}" if kind == "opt" else f"{kind}_{name}"
            a, b = (np.array(attrgetter(path)(model), float, ndmin=1) for model in models)
            if a.shape != b.shape:
                return []
            # Each owner is named once, with the first of its values that differs.
            places = np.argwhere(~np.isclose(a, b, rtol=1e-4))[::-1].tolist()
            for of, place in {_owner(models[0], kind, p[0]): tuple(p) for p in places}.items():
                found.append(f"{name}{of} ({a[place]:.4g} to {b[place]:.4g})")
    return found


def _owner(model: Any, kind: str, row: int) -> str:
    if kind == "opt":
        return ""
    named, number = ("jnt", int(model.dof_jntid[row])) if kind == "dof" else (kind, row)
    return f" of {getattr(model, named)(number).name or f'{kind} {number}'}"


def parts_of(model: Any) -> dict[str, dict[int, str]]:
    """For each change, the names of what it can act on, by their numbers in the model."""
    bodies = {n: model.body(n).name or f"body {n}" for n in range(1, model.nbody)} | {0: "ground"}
    joints = {n: model.joint(n).name or f"joint {n}" for n in range(model.njnt)}
    driven = [
        joints[model.actuator_trnid[n, 0]] if model.actuator_trntype[n] == 0 else f"motor {n}"
        for n in range(model.nu)
    ]
    moving = [n for n in range(1, model.nbody) if model.body_dofnum[n]]
    return {
        "mass": {n: name for n, name in bodies.items() if model.body_mass[n] > 0},
        "friction": {n: name for n, name in bodies.items() if model.body_geomnum[n]},
        "damping": {n: joints[n] for n in joints if model.dof_damping[model.dof_jntid == n].any()},
        "motor": {n: model.actuator(n).name or name for n, name in enumerate(driven)},
        "push": {n: bodies[n] for n in moving[:1]},
    }


def _scale(model: Any, setting: Setting) -> None:
    name, factor = setting.name, setting.size
    parts = list(parts_of(model)[name] if setting.parts is None else setting.parts)
    if name == "mass":
        model.body_mass[parts] *= factor
        model.body_inertia[parts] *= factor
    elif name == "friction":
        geoms = np.isin(model.geom_bodyid, parts)
        model.geom_friction[geoms] *= factor
        model.pair_friction[geoms[model.pair_geom1] | geoms[model.pair_geom2]] *= factor
    elif name == "damping":
        model.dof_damping[np.isin(model.dof_jntid, parts)] *= factor
    else:
        # A servo's gear would move its target too, so its gains are scaled instead.
        chosen = np.isin(np.arange(model.nu), parts)
        servos = chosen & (model.actuator_biastype == _AFFINE_BIAS)
        model.actuator_gear[chosen & ~servos] *= factor
        for values in (model.actuator_gainprm, model.actuator_biasprm, model.actuator_forcerange):
            values[servos] *= factor


class Physics(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It changes the model after each reset, since a task's own reset may set the same values."""

    def __init__(self, env: Env, settings: Sequence[Setting]) -> None:
        super().__init__(env)
        self._task: Any = env.unwrapped
        self._scaled = [each for each in settings if each.name != "push"]
        self._push = next((each.size for each in settings if each.name == "push"), 0.0)

    def _derive(self) -> None:
        """What MuJoCo works out from the masses when it compiles a model."""
        mujoco = importlib.import_module("mujoco")
        mujoco.mj_setConst(self._task.model, mujoco.MjData(self._task.model))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        model = self._task.model
        for name, values in vars(self._task).get(_SAVED, {}).items():
            getattr(model, name)[:] = values
        self._derive()
        began = self.env.reset(seed=seed, options=options)
        vars(self._task)[_SAVED] = {name: getattr(model, name).copy() for name in _CHANGED.split()}
        for setting in self._scaled:
            _scale(model, setting)
        self._derive()
        self._random = np.random.default_rng([seed or 0, _PUSH_STREAM])
        self._wait, self._step_seconds = SECONDS_BETWEEN_PUSHES * self._random.random(), 0.0
        return began

    def _force(self, body: int) -> Any:
        """Over one step, it changes the speed of the whole robot by the size of the push."""
        model, angle = self._task.model, 2 * np.pi * self._random.random()
        way = [np.cos(angle), np.sin(angle), 0]
        if model.jnt_type[model.body_jntadr[body]] != _FREE_JOINT:
            way = [np.sign(way[0]), 0, 0]
        return np.array(way) * model.body_subtreemass[body] * self._push / self._step_seconds

    def step(self, action: Any) -> Stepped:
        if not self._push:
            return self.env.step(action)
        data, body, force = self._task.data, 0, np.zeros(3)
        if self._wait <= 0 < self._step_seconds:
            [body] = parts_of(self._task.model)["push"]
            force, self._wait = self._force(body), self._wait + SECONDS_BETWEEN_PUSHES
        before = data.time
        data.xfrc_applied[body, :3] += force
        stepped = self.env.step(action)
        data.xfrc_applied[body, :3] -= force
        self._step_seconds = data.time - before
        self._wait -= self._step_seconds
        return stepped
