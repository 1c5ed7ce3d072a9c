"""Run by `.ci/release`, where postbayes is installed with no extras, away from the checkout."""

import re
from importlib import metadata
from pathlib import Path

if __name__ == "__main__":
    import postbayes as pb

    checkout = Path(__file__).parents[1]
    assert checkout not in Path(pb.__file__).parents
    tops = {path.parts[0] for path in metadata.files("postbayes")}
    assert tops == {"postbayes", f"postbayes-{metadata.version('postbayes')}.dist-info"}, tops
    assert all(len(getattr(pb.datasets, name)()) for name in pb.datasets.__all__)

    readme = (checkout / "README.md").read_text(encoding="utf-8")
    namespace = {}
    exec("".join(re.findall(r"```python\n(.*?)```", readme, flags=re.DOTALL)), namespace)
    assert {10, 19, 29, 33} <= set(namespace["post"].outliers)
