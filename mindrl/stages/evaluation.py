from statistics import fmean

from mindrl.reporting.metrics import Metrics, by_group, verifier_metrics
from mindrl.stages.generation import Generator


def evaluate_sets(generator: Generator) -> Metrics:
    """`eval/accuracy` is the mean over the sets. Draws are seeded alike at every step, so that steps compare."""
    recipe, metrics = generator.inputs.recipe, {}
    config, count = recipe.eval, recipe.eval.samples_per_prompt
    accuracies = []
    for name, listed in generator.inputs.eval_prompts.items():
        prefix, prompts, seed = f"eval/{name}".rstrip("/"), dict(enumerate(listed)), (recipe.run.seed, 0)
        greedy = generator.generate(prompts, 1, generator.settings(config.max_new_tokens, None), seed)
        # A reward model alone cannot say what is correct.
        judged = all(sample.correct is not None for sample in greedy)
        if judged:
            accuracies.append(fmean(bool(sample.correct) for sample in greedy))
            metrics[f"{prefix}/accuracy"] = accuracies[-1]
        metrics[f"{prefix}/reward"] = fmean(sample.score for sample in greedy)
        metrics[f"{prefix}/length"] = fmean(len(sample.response_ids) for sample in greedy)
        drawn = (
            generator.generate(prompts, count, generator.settings(config.max_new_tokens, config), seed) if count else []
        )
        if drawn:
            metrics[f"{prefix}/reward@{count}"] = fmean(sample.score for sample in drawn)
        if drawn and judged:
            metrics[f"{prefix}/mean@{count}"] = fmean(bool(sample.correct) for sample in drawn)
            metrics[f"{prefix}/pass@{count}"] = fmean(
                any(sample.correct for sample in group) for group in by_group(drawn)
            )
        metrics.update(verifier_metrics(greedy, prefix))
        for failure in ("errors", "timeouts"):
            metrics[f"{prefix}/{failure}"] += sum(sample.details[failure] for sample in drawn)
    return {"eval/accuracy": fmean(accuracies), **metrics} if accuracies else metrics
