"""The measurements behind `experiments.benchmark`. Only the command is a public interface."""
