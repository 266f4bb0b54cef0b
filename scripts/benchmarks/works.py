"""The works that are measured. Each yields rows of: what, against what, ours, theirs, unit."""

from benchmarks import encoders, feeding, language, overheads, sweeps, training

WORKS = {
    work.__name__: work
    for work in (
        training.mlp,
        training.mlp_default,
        training.gpt,
        training.gpt_bfloat16,
        language.to_loss,
        language.lora,
        language.sampling,
        language.batches,
        language.rollouts,
        encoders.minilm,
        encoders.dinov2,
        feeding.jpegs,
        feeding.stream,
        sweeps.fused,
        sweeps.fused_dqn,
        training.rows,
        training.rows_adagrad,
        training.rows_limit,
        training.rows_ema,
        training.dqn,
        training.ppo,
        training.sac,
        overheads.startup,
        overheads.saving,
        overheads.ema,
        overheads.length,
        overheads.tables,
    )
}
