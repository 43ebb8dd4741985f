"""What the driver says of itself, to Kubernetes' sidecars and to the kubelet."""

import logging
from pathlib import Path

from nvstore.base.text import printable
from nvstore.base.version import VERSION
from nvstore_client.csi import messages
from nvstore_client.csi.messages import DRIVER_NAME, Message, types

log = logging.getLogger(__name__)


class IdentityService:
    def get_plugin_info(self, _: Message) -> Message:
        return types.PluginInfo(name=DRIVER_NAME, vendor_version=VERSION)

    def get_plugin_capabilities(self, _: Message) -> Message:
        return types.PluginFeatures(
            capabilities=[
                {"service": {"type": messages.CONTROLLER_SERVICE}},
                {"volume_expansion": {"type": messages.ONLINE_EXPANSION}},
            ]
        )

    def probe(self, _: Message) -> Message:
        """Ready also in an outage of the cluster, which restarting the driver would not end."""
        return types.Readiness(ready={"value": True})


class Registration:
    """The kubelet calls this at any socket that appears in its directory of plugins."""

    def __init__(self, endpoint: Path) -> None:
        self._endpoint = endpoint

    def get_info(self, _: Message) -> Message:
        return types.Registration(
            type="CSIPlugin",
            name=DRIVER_NAME,
            endpoint=str(self._endpoint),
            supported_versions=["1.0.0"],
        )

    def notify_registration_status(self, status: Message) -> None:
        if status.plugin_registered:
            log.info("the kubelet has registered %s", DRIVER_NAME)
        else:
            log.error("the kubelet refuses %s: %s", DRIVER_NAME, printable(status.error))
