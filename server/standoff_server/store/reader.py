"""Read-only access to the store for worker processes, on one connection."""

from standoff_server.settings import Settings
from standoff_server.store.data_directory import get_database_locations
from standoff_server.store.db.lookups import LookupExecutor
from standoff_server.store.db.vault import Vault
from standoff_server.store.repositories.subjects import SubjectRepository
from standoff_server.store.repositories.templates import TemplateRepository


class StoreReader:
    """Reads a store that the API process has already opened and migrated."""

    def __init__(self, settings: Settings) -> None:
        location, _ = get_database_locations(settings)
        self.shared = isinstance(location, str)
        self.lookups = LookupExecutor(location)
        self.vault = Vault(self.lookups, settings.encryption_key)
        self.subjects = SubjectRepository(self.vault)
        self.templates = TemplateRepository(self.vault)

    def close(self) -> None:
        self.lookups.close()
