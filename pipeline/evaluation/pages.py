"""The rendering of self-contained HTML pages from the templates of this package."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.evaluation.tables import format_score


def render_page(template_name: str, **variables: Any) -> str:
    """Render a template that extends page.html. Every variable is escaped."""
    loader = PackageLoader("pipeline.evaluation")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters.update(score=format_score, base64=base64.b64encode)
    return environment.get_template(template_name).render(variables)
