"""Where tasks come from, and their trees and environments."""
