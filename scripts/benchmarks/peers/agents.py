"""Reinforcement learning in rejax."""

from pathlib import Path


def dqn_rejax(folder: Path, seeds: str = "1") -> float:
    """The recipe's network, and its 49,000 updates of 128 over 500,000 environment steps.

    rejax updates once for each step of its environments, so it gets ten of them side by side.
    """
    import jax
    import rejax

    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        total_timesteps=500_000,
        eval_freq=500_000,
        num_envs=10,
        num_epochs=1,
        buffer_size=10_000,
        fill_buffer=10_000,
        batch_size=128,
        learning_rate=2.5e-4,
        gamma=0.99,
        target_update_freq=500,
        exploration_fraction=0.5,
        ddqn=False,
        skip_initial_evaluation=True,
    )
    algorithm = algorithm.replace(agent=algorithm.agent.clone(hidden_layer_sizes=(120, 84)))
    train, keys = algorithm.train, jax.random.PRNGKey(0)
    if int(seeds) > 1:
        keys = jax.random.split(keys, int(seeds))  # Spread over the devices, as our lanes are.
        train, keys = jax.pmap(jax.vmap(train)), keys.reshape(jax.device_count(), -1, 2)
        return float(train(keys)[1][1].mean())
    _, (_, returns) = jax.jit(train)(keys)
    return float(returns.mean())


def ppo_rejax(folder: Path) -> float:
    """The recipe's networks and settings. rejax has no schedule, which can only save it time."""
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=99_840,
        eval_freq=99_840,
        num_envs=8,
        num_steps=32,
        num_epochs=20,
        num_minibatches=1,
        learning_rate=1e-3,
        max_grad_norm=0.5,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        skip_initial_evaluation=True,
    )
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(0))
    return float(returns.mean())


def sac_rejax(folder: Path) -> float:
    """The recipe's networks, and its 20,000 updates of 128, one for each environment step."""
    import jax
    import rejax

    algorithm = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(64, 64),
        agent_kwargs={"activation": "relu"},
        total_timesteps=20_000,
        eval_freq=20_000,
        num_envs=1,
        num_epochs=1,
        buffer_size=20_000,
        fill_buffer=0,
        batch_size=128,
        learning_rate=1e-3,
        gamma=0.99,
        polyak=0.995,
        skip_initial_evaluation=True,
    )
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(0))
    return float(returns.mean())
