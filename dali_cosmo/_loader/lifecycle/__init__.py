"""A loader's start, its saved state and its end.

runner.py      starts the threads, files and buffers that a `LoaderConfig` calls for
footprint.py   works out how much memory they take
lifetime.py    ends them: when the loader is closed or collected, or at exit
interrupts.py  lets Ctrl-C end a wait inside TensorFlow

identity.py    lists the settings, or *facts*, that a saved state must share with its loader
facts.py       says how a state spells them
migration.py   converts the facts of states from release 0.2.0 and before
lightning.py   has PyTorch Lightning load the states that it would forget
"""
